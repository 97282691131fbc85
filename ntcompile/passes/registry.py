"""Every rule, in the order in which they run."""

from __future__ import annotations

from ntcompile.fusions import attention_gate, norm_backward, norms, rope_qk
from ntcompile.fusions.experts import choice, router, shared
from ntcompile.fusions.gemm import (
    epilogue,
    gated,
    gathered,
    group,
    half_gate,
    lora,
    matmul,
    prologue,
    residual,
    rounding,
    scaled,
    skip_zeros,
)
from ntcompile.fusions.kv_cache import cache_write, paged_reads, stored_keys
from ntcompile.fusions.recurrent import conv as recurrence_conv
from ntcompile.fusions.recurrent import in_place
from ntcompile.fusions.recurrent import norm as recurrence_norm
from ntcompile.fx.rule import Rule
from ntcompile.passes import clean_up, descent, saved_rstd, saved_tensors
from ntcompile.passes.attention import biases, block_mask, gqa, layout, masks
from ntcompile.patterns import activation, norm, rope
from ntcompile.patterns.attention import decomposed, dropout, latent, library, preserve_sdpa
from ntcompile.patterns.counts import rule as counts
from ntcompile.patterns.cross_entropy import losses
from ntcompile.patterns.cross_entropy import rule as cross_entropy
from ntcompile.patterns.dequantize import rule as dequantize
from ntcompile.patterns.experts import rule as experts
from ntcompile.patterns.recurrent import conv, step, whole

# A module stands for the rules that it defines, from the top down.
_IN_ORDER = (
    # The larger patterns come first, so that a smaller one takes no node out of them.
    *(cross_entropy, losses, preserve_sdpa.match, library, decomposed, dropout, counts, dequantize),
    *(conv, whole, step),
    *(norm.match_layer_norm, norm.match_rms_norm, rope, activation),
    experts,  # It takes in a gate that is an op already.
    latent,  # Its weight may be one that `dequantize` writes out.
    saved_rstd,  # `saved_tensors` guards the op that it makes too.
    *(gqa, biases, masks, layout, saved_tensors, block_mask),
    norm_backward,  # It starts from a norm that has taken in no sum.
    *(recurrence_conv, recurrence_norm, in_place),
    # A decode step's fusions come before those that would take its norms and rotations.
    *(norms.match_centring, attention_gate, paged_reads, cache_write, stored_keys),
    *(matmul, scaled, gathered.match_product, lora, epilogue, gated, gathered.match_group, group),
    *(half_gate, router, shared.match_up),  # Launches are joined before one of them takes a norm.
    rounding,  # Until here, matmuls that round their input have another x than those that do not.
    *(norms.match_sandwich, norms.match_scale, norms.match_addend, norms.match_sibling),
    *(norms.match_reduced_residual, gathered.match_norm, prologue),
    # A sum that the experts take in is no near miss for the matmul that made its other term.
    *(residual.match_experts, residual.match_matmul, shared.match_down, skip_zeros),
    *(choice, rope_qk, norms.match_residual),
    *(clean_up, descent),
)
_LISTED = (item for entry in _IN_ORDER for item in (entry, *vars(entry).values()))
RULES = sorted((item for item in _LISTED if isinstance(item, Rule)), key=lambda rule: rule.stage)

# The names that `ntops.disable` takes.
REPEATED_LAYERS = "repeated_layers"
SWITCHES = (*dict.fromkeys(rule.name for rule in RULES), REPEATED_LAYERS)
