"""Fragments for what lies between the matmuls of Gemma, and for the routers of recent models."""

from fuzz import fragments


def _linear(w, x, width="D"):
    return fragments._linear(w, x, width, "D")


def _normed(w, x):
    return fragments._normed(w, x, "D")


def sandwich(w):
    x = w.operand("x", "B, S, D")
    branch = w.let(x, _normed(w, x), _normed(w, _linear(w, x)))
    residual = w.tensor("r", "B, S, D")
    residual = _normed(w, residual) if w.chance(0.25) else residual
    total = w.let(f"{residual} + {branch}", f"{branch} + {residual}")
    if w.chance(0.2):
        total = w.let(f"{x} + {_normed(w, total)}")
    if w.chance(0.5):
        scale = w.tensor("scale", w.pick("1", "1", "1, 1, 1", "D"))
        total = w.let(
            f"{total} * {scale}", f"{scale} * {total}", f"{total}.mul_({scale})", f"{total} / 1.5"
        )
    w.program.outputs += [total] * w.chance(0.6)
    y = _linear(w, _normed(w, total) if w.chance(0.65) else total)
    for _ in range(w.pick(0, 0, 1, 2)):
        other = _normed(w, w.let(total, f"{total}.flatten(0, 1)"))
        w.program.outputs.append(
            _linear(w, w.let(other, f"{other} * 0.25", f"{other} * {w.tensor('s', '1')}"))
        )
    gate = w.tensor("u", w.pick("B, S, D", "B, S, D", "B, S, 1"))
    return w.let(y, f"F.gelu({y}) * {gate}", f"{gate}.sigmoid() * {y}", f"({y} / 3).tanh() * 3")


def _in_the_best_group(w, keys):
    grouped = w.let(f"{keys}.view(-1, 2, 2)")
    totals = w.let(f"{grouped}.topk(2)[0].sum(-1)", f"{grouped}.amax(-1)", f"{grouped}.max(2)[0]")
    best, fill = w.let(f"{totals}.topk({w.pick(1, 1, 2)})[1]"), w.pick("-math.inf", "-9.0")
    kept = w.let(f"torch.zeros_like({totals}).scatter(1, {best}, 1)")
    return w.let(
        f"{keys}.masked_fill(~{kept}[..., None].expand(-1, 2, 2).reshape(-1, 4).bool(), {fill})",
        f"{grouped}.masked_fill({kept}[..., None] == 0, {fill}).flatten(1)",
        f"{keys}.where({kept}.repeat_interleave(2, 1).bool(), {fill})",
        f"{keys}.where({kept}.repeat(1, 2).bool(), {fill})",
    )


def _routed(w, x):
    """The keys are float32 numbers of any size, so that a near tie is unlikely."""
    logits = _linear(w, x, "4") if w.program.dtype == "float32" else w.tensor("logits", "B * S, 4")
    scores = w.let(f"{logits}.to(WIDE).sigmoid()", f"{logits}.to(WIDE).softmax(-1)")
    keys = w.let(f"{scores} + {w.tensor('bias', '4', scale=0.3)}")
    keys = _in_the_best_group(w, keys) if w.chance(0.5) else keys
    ids = w.let(f"{keys}.topk(2)[1]")
    shares = w.let(f"{scores}.gather(1, {ids})")
    total = w.let(f"{shares}.sum(-1, keepdim=True)")
    total = w.let(total, f"{total} + 0.1", f"{total}.clamp(min=0.7)")
    shares = w.let(shares, f"{shares} / {total}")
    shares = w.let(shares, f"{shares} * 2.5", f"{w.tensor('scales', '4')}[{ids}] * {shares}")
    return ids, w.let(f"{shares}.to(DTYPE)")


def shared_experts(w):
    x = w.let(f"{w.operand('x', 'B, S, D')}.flatten(0, 1)")
    normed = _normed(w, x) if w.chance(0.6) else x
    routed = fragments._gathered_experts(w, normed, *_routed(w, normed))
    hidden = fragments._gated(w, *(_linear(w, normed, "48") for _ in "gu"))
    shared = fragments._linear(w, hidden, "D", "48")
    if w.chance(0.5):
        shared = w.let(f"{_linear(w, normed, '1')}.sigmoid() * {shared}")
    return w.let(
        f"{routed} + {shared}", f"{x} + ({shared} + {routed})", f"{x} + {shared} + {routed}"
    )
