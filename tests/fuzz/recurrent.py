"""Fragments for causal convolutions and recurrences, with their states in inputs or in pools."""


def _state(w, stem, shape):
    """A state, and a function that stores the next one."""
    kind = w.pick("returned", "copied", "pooled", "pooled")
    if kind != "pooled":
        state = w.tensor(stem, f"B, {shape}")
        store = (
            w.program.outputs.append
            if kind == "returned"
            else lambda new: w.do(f"{state}.copy_({new})")
        )
        return state, store
    pool, read = w.tensor(stem, f"B + 2, {shape}"), w.input("rows", "B - arange(B)")
    write = w.input("rows", "arange(B).int()") if w.chance(0.4) else read
    state = w.let(f"{pool}[{read}]", f"{pool}.index_select(0, {read})")
    return state, lambda new: w.do(f"{pool}[{write}] = {new}.to({pool}.dtype)")


def _convolved(w, x, channels):
    """Of [B, S, channels]."""
    width = w.pick(2, 4)
    weight, x = w.tensor("taps", f"{channels}, 1, {width}", scale=0.5), w.let(f"{x}.mT")
    bias = w.tensor("bias", channels) if w.chance(0.5) else None
    if w.chance(0.25):
        history = w.let(f"F.pad({x}, ({width - 1}, 0))")
    else:
        past = width - w.pick(0, 1)
        state, store = _state(w, "past", f"{channels}, {past}")
        history = w.let(f"torch.cat([{state}, {x}], -1)")
        store(w.let(f"{history}[..., -{past}:].clone()"))
    conv = f"F.conv1d({history}, {weight}, {bias}, groups={weight}.shape[0]"
    y = w.let(f"{conv})", f"{conv}, padding={width - 1})[..., :{history}.shape[2]]")
    tokens = f"[..., -{x}.shape[2]:]"
    return w.let(f"F.silu({y}){tokens}.mT", f"F.silu({y}{tokens}.mT)", f"{y}{tokens}.mT")


def conv(w):
    x = w.operand("x", "B, S, D")
    y = _convolved(w, w.let(x, f"{x} * {w.tensor('b', 'B, S, D')}"), "D")
    return w.let(y, f"{w.tensor('c', 'B, S, D')} * {y}")


def _step(w, state, q, k, v, decay, rate, erases):
    decayed = w.let(f"{state} * {decay}[..., None, None]")
    if erases:
        held = w.let(
            f"({decayed} * {k}[..., None]).sum(-2)",
            f"torch.einsum('bhk,bhkv->bhv', {k}, {decayed})",
            f"{decay}[..., None] * ({k}[:, :, None] @ {state})[:, :, 0]",
        )
        v = w.let(f"{v} - {held}")
    state = w.let(
        f"{decayed} + {k}[..., None] * ({v} * {rate}[..., None])[:, :, None]",
        f"torch.einsum('bhk,bhv->bhkv', {rate}[..., None] * {k}, {v}) + {decayed}",
    )
    return state, w.let(
        f"({state} * {q}[..., None]).sum(2)", f"({q}[:, :, None] @ {state}).squeeze(2)"
    )


def recurrence(w):
    """Over the first one or two tokens."""
    x, erases = w.tensor("x", "B, S, 2 * E + D"), w.chance(0.6)
    state, store = _state(w, "state", "H, E, E")
    x = _convolved(w, x, "2 * E + D") if w.chance(0.6) else x
    size, heads = f"{state}.shape[2]", f"{state}.shape[1]"
    gates, outputs, state = w.tensor("gates", "2, B, S, H"), [], w.let(f"{state}.to(WIDE)")
    for token in range(min(w.scope["S"], 2)):
        q, k, v = (
            w.let(f"{x}[:, {token}, {part}].to(WIDE).unflatten(1, (-1, {size}))")
            for part in (f":{size}", f"{size}:2 * {size}", f"2 * {size}:")
        )
        q, k = (w.let(f"{y}.repeat_interleave({heads}, 1)", y) for y in (q, k))
        k = w.let(f"F.normalize({k}, dim=-1)", f"{k} * (({k} * {k}).sum(-1, True) + 0.1).rsqrt()")
        a, b = (w.let(f"{gates}[{place}, :, {token}].to(WIDE)") for place in range(2))
        decay = w.let(f"(-0.5 * F.softplus({a})).exp()", f"{a}.sigmoid()", f"{a}.clamp(0.2, 0.9)")
        state, y = _step(
            w, state, w.let(q, f"{q} / 4"), k, v, decay, w.let(f"{b}.sigmoid()"), erases
        )
        outputs.append(w.let(y, f"{y} + {b}[..., None] * {v}"))
    store(state)
    y = w.let(
        f"torch.stack([{', '.join(outputs)}], 1)" if outputs[1:] else f"{outputs[0]}[:, None]"
    )
    gate = w.let(f"F.silu({w.tensor('z', f'B, {len(outputs)}, H, E')}.to(WIDE))")
    normed = f"F.rms_norm({{}}, {y}.shape[-1:], {w.tensor('w', 'E')}.to(WIDE), 1e-3)"
    y = w.let(y, f"{normed.format(y)} * {gate}", normed.format(f"{y} * {gate}"))
    w.program.outputs.append(w.let(f"{y}.to(DTYPE)"))
