"""Every spelling of an idea becomes one op. These modules know FX, and no kernels."""

from . import attention, gate, matmul_nnz, rms_norm, rope

# The larger patterns come first, so that a smaller one takes no node out of them.
RULES = [*attention.RULES, *matmul_nnz.RULES, *rms_norm.RULES, *rope.RULES, *gate.RULES]
PATTERNS = tuple(dict.fromkeys(rule.pattern for rule in RULES))
