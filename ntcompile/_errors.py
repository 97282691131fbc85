class VerificationError(RuntimeError):
    """Under `ntops.verify`, a kernel's result differed from its op's reference."""
