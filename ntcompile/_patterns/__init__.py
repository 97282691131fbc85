"""Every spelling of an idea becomes one op. These modules know FX, and no kernels."""

from . import attention, gate, library_attention, matmul_nnz, rms_norm, rope

# The larger patterns come first, so that a smaller one takes no node out of them.
_IN_ORDER = (library_attention, attention, matmul_nnz, rms_norm, rope, gate)
RULES = [rule for module in _IN_ORDER for rule in module.RULES]
PATTERNS = tuple(dict.fromkeys(rule.pattern for rule in RULES))
