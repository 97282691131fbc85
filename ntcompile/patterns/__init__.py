"""Every spelling of an idea becomes one op. These modules know FX, and no kernels."""

from ntcompile.patterns import activation, matmul_nnz, norm, rope
from ntcompile.patterns.attention import decomposed, library

# The larger patterns come first, so that a smaller one takes no node out of them.
_IN_ORDER = (library, decomposed, matmul_nnz, norm, rope, activation)
RULES = [rule for module in _IN_ORDER for rule in module.RULES]
PATTERNS = tuple(dict.fromkeys(rule.pattern for rule in RULES))
