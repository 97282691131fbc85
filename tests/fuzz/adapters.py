"""Linear layers in which each row has a low-rank adapter of its own."""

from fuzz import fragments


def _gathered(w, x, ids, outputs, width):
    stack = w.tensor("stack", f"3, {outputs}, {width}", scale=0.3)
    weights = w.let(*[f"{stack}[{ids}].to(WIDE)"] * 5, f"{stack}[{ids}]", f"{stack}[{ids}.flip(0)]")
    rows = w.let(f"{x}.to(WIDE)[:, None]", f"{x}.unsqueeze(1).to(WIDE)")
    return w.let(f"({weights} * {rows}).sum(-1)", f"({rows} * {weights}).sum(2)")


def _adapted(w, x, ids):
    rank = w.pick(4, 4, 3)
    base = w.let(f"F.linear({x}, {w.tensor('w', 'D, D', scale=0.2)})")
    low = _gathered(w, w.let(f"{x}.flatten(0, 1)"), ids, rank, "D")
    update = w.let(f"{_gathered(w, low, ids, 'D', rank)}.view({base}.shape)")
    return w.let(f"({base} + {update}).to(DTYPE)", f"({update} * 0.5 + {base}).to(DTYPE)")


def mixed(w):
    x = w.operand("x", "B, S, D")
    y = fragments._normed(w, x, "D") if w.chance(0.5) else x
    first, second = (
        w.input("ids", f"torch.arange(B * S, device=DEVICE) * {step} % 5 - 2") for step in (2, 3)
    )
    y, other = _adapted(w, y, first), _adapted(w, y, w.pick(first, first, second))
    return w.let(f"F.silu({y}) * {other}", f"{y} * {other}", f"{y} + {x}")
