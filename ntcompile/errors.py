class VerificationError(RuntimeError):
    """Under `ntops.verify`, a kernel's result differed from its op's reference."""


class FallbackWarning(UserWarning):
    """A call takes a slower way: a kernel cannot run here, or our loop cannot serve a request."""


class BugWarning(UserWarning):
    """One of our rules raised, so its subgraph was left to Inductor."""


class UsageError(Exception):
    """A command cannot do what was asked. The message is all that the user sees."""


class Unsupported(Exception):
    """The engine cannot serve a request. The message completes "it is handed over because"."""


def require_support(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
