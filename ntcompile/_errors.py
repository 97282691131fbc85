class VerificationError(RuntimeError):
    """Under `ntops.verify`, a kernel's result differed from its op's reference."""


class UsageError(Exception):
    """A command was asked for something that it cannot do. The message is all that the user sees."""
