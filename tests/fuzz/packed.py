"""A fragment for weights whose format is declared, as `ntcompile.from_pretrained` declares it."""

import ntcompile.backend  # noqa: F401
from fuzz import fragments
from ntcompile.ops.gemm.codebooks import E2M1, Codebook
from ntcompile.ops.gemm.integers import Integers
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.scales import Nibbles, Rescaled
from ntcompile.ops.parts import flatten

_OPS = "torch.ops.ntcompile"
_DEFINE_OPS = "__import__('ntcompile.backend')"


def _stored(w, stem, expression):
    name = w.input(stem, expression)
    w.program.before.append(f"torch._dynamo.mark_static_address({name})")
    return name


def _linear(w, x):
    seed, group = w.random.randrange(1000), w.pick(8, 16)
    pairs = _stored(w, "codes", f"words({seed}, D, D // 2)")
    # Bytes, so that nothing asks for their gradient.
    scales = _stored(w, "scales", f"words({seed}, D, D // {group}) % 3")
    codes = Integers(..., 4, shifts=w.pick((0, 4), (4, 0)))
    zeros = Nibbles(codes, "sub", ..., 1, group, is_code=True)
    codes = w.pick(Codebook(codes, E2M1), Rescaled(codes, "sub", 8.0), zeros)
    if codes is zeros:
        pairs += ", " + _stored(w, "zeros", f"words({seed + 1}, D, -(D // -{2 * group}))")
    weight = Rescaled(Rescaled(codes, "mul", ..., 1, group), "div", 16.0)
    declared = f"[{pairs}, {scales}], {flatten((weight,))[1]!r}"
    unpacked = f"{_OPS}.unpack({declared}, DTYPE)"
    return w.let(
        *[f"{_OPS}.packed_linear({x}, {declared}, False)"] * 4,
        f"{_OPS}.packed_linear({x}, {declared}, True)",
        f"F.linear({x}, {unpacked})",
        f"{x} @ {unpacked}",
        f"F.linear({x}, {unpacked}[8:]).repeat(1, 1, 2)[..., : {x}.shape[-1]]",
    )


def reordered_stack(w, width, depth):
    """Four experts in activation order."""
    w.program.before.append(_DEFINE_OPS)
    seed = w.random.randrange(1000)
    pairs = _stored(w, "codes", f"words({seed}, 4, {width}, {depth} // 2)")
    keys = _stored(w, "keys", f"words({seed + 1}, 4, 1, {depth})")
    weight = Rescaled(Rescaled(Integers(..., 4, shifts=(0, 4)), "sub", 8.0), "div", 24.0)
    stack = f"{_OPS}.unpack([{pairs}], {flatten((weight,))[1]!r}, DTYPE)"
    return w.let(f"{_OPS}.unpermute({stack}, {keys}.argsort(stable=True))")


def _round(w, x, scale):
    rounding = Rounding(is_float=w.chance(0.5), scale=...)
    return w.let(f"{_OPS}.round_input({x}, [{scale}], {flatten(rounding)[1]!r})")


def _rounded(w, x):
    """Integers to steps of 1.25 times a power of two, so that none lies between two codes."""
    if w.chance(0.3):  # As for a scale that the whole input decides.
        return _round(w, x, w.let(f"(1.25 * (1 + ({x}.sum() > 0))).float().view(1, 1)"))
    return _round(w, x, _stored(w, "scale", "torch.full((1, 1), 1.25, device=DEVICE).float()"))


def rounded_by_expert(w, rows, ids):
    """As `_rounded`, with a scale for each of four experts."""
    w.program.before.append(_DEFINE_OPS)
    scales = _stored(
        w, "scales", "torch.tensor([[2.5], [0.625], [5], [1.25]], device=DEVICE).float()"
    )
    return _round(
        w, rows, w.let(*[f"{scales}[{ids}]"] * 4, f"{scales}[{ids}.flip(0)]", f"{scales}[:1]")
    )


def declared(w):
    w.program.before.append(_DEFINE_OPS)
    if w.chance(0.3):
        x = w.tensor("x", "B, S, D", "integers")
        w.program.outputs += [w.stream] * bool(w.stream)
        inputs = [_rounded(w, x), w.pick(x, None) or _rounded(w, x)]
    else:
        x = w.operand("x", "B, S, D")
        inputs = [fragments._normed(w, x, "D") if w.chance(0.5) else x] * 2
    y, other = (_linear(w, each) for each in inputs)
    return w.let(f"F.silu({y}) * {other}", f"{y} + {other}", f"{y} + {x}")
