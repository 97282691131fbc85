"""Every rule, in the order in which they run."""

from __future__ import annotations

from ntcompile.fusions import centred_norm, norm_backward, residual_norm, rope_qk, sandwich_norm
from ntcompile.fusions.experts import choice, router
from ntcompile.fusions.experts import residual as experts_residual
from ntcompile.fusions.gemm import (
    epilogue,
    gated,
    group,
    lora,
    matmul,
    prologue,
    residual,
    scaled,
    skip_zeros,
)
from ntcompile.fusions.kv_cache import paged_reads
from ntcompile.fusions.kv_cache import rule as kv_cache
from ntcompile.fx.rule import Rule
from ntcompile.passes import clean_up, descent, saved_rstd, saved_tensors
from ntcompile.passes.attention import block_mask, gqa, layout, masks
from ntcompile.patterns import activation, layer_norm, norm, rope
from ntcompile.patterns.attention import decomposed, dropout, library, preserve_sdpa
from ntcompile.patterns.counts import rule as counts
from ntcompile.patterns.cross_entropy import rule as cross_entropy
from ntcompile.patterns.dequantize import rule as dequantize
from ntcompile.patterns.experts import rule as experts

_IN_ORDER = (
    # The larger patterns come first, so that a smaller one takes no node out of them.
    *(cross_entropy, preserve_sdpa, library, decomposed, dropout, counts, dequantize),
    *(layer_norm, norm, rope, activation),
    experts,  # It takes in a gate that is an op already.
    saved_rstd,  # `saved_tensors` guards the op that it makes too.
    *(gqa, masks, layout, saved_tensors, block_mask),
    norm_backward,  # It starts from a norm that has taken in no sum.
    # A decode step's fusions come before those that would take its norms and rotations.
    *(centred_norm, paged_reads, kv_cache, matmul, scaled, lora, epilogue, gated, group),
    # A sum that the experts take in is no near miss for the matmul that made its other term.
    *(sandwich_norm, prologue, experts_residual, residual, skip_zeros),
    *(router, choice),
    *(rope_qk, residual_norm),
    *(clean_up, descent),
)
RULES: list[Rule] = sorted(
    (rule for module in _IN_ORDER for rule in module.RULES), key=lambda rule: rule.stage
)

# The names that `ntops.disable` takes.
REPEATED_LAYERS = "repeated_layers"
SWITCHES = (*dict.fromkeys(rule.name for rule in RULES), REPEATED_LAYERS)
