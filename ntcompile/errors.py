class VerificationError(RuntimeError):
    """Under `ntops.verify`, a kernel's result differed from its op's reference."""


class UsageError(Exception):
    """A command cannot do what was asked. The message is all that the user sees."""
