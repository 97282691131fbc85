"""Fragments for the steps around an attention, and for attention over a latent."""

from fuzz import fragments


def _heads(w, x, size="E"):
    return w.let(f"{x}.unflatten(-1, (-1, {eval(size, w.scope)})).transpose(1, 2)")


def _normed_heads(w, x, heads):
    if w.chance(0.4):
        return _heads(w, fragments._normed(w, x, f"{heads} * E"))
    return fragments._normed(w, _heads(w, x), "E") if w.chance(0.7) else _heads(w, x)


def _gated(w, out):
    activation = w.pick("{}.sigmoid()", "F.softplus({})", "{}.to(WIDE).sigmoid().to(DTYPE)")
    shape, view, gate = w.pick(
        ("B, S, D", "{}.transpose(1, 2).flatten(2)", "{}"),
        ("B, S, H", "{}.transpose(1, 2)", "{}[..., None]"),
        ("B, S, H, E", "{}", "{}.transpose(1, 2)"),
        ("H, 1, 1", "{}", "{}"),
    )
    gate = w.let(gate.format(activation.format(w.tensor("g", shape))))
    return w.let(f"{view.format(out)} * {gate}", f"{gate} * {view.format(out)}")


def _visible(w, keys, at):
    return w.let(f"arange({keys}.shape[2]) <= {at}[:, None]") if w.chance(0.75) else None


def normed_and_gated(w):
    grouped = w.chance(0.5)
    heads = "H // 2" if grouped else "H"
    q = _normed_heads(w, w.operand("q", "B, S, D"), "H")
    k = w.tensor("k", f"B, S, {heads} * E")
    v = k if w.chance(0.3) else w.tensor("v", f"B, S, {heads} * E")
    k, v = (_normed_heads(w, x, heads) for x in (k, v))
    rotate = fragments._rotation(w, w.pick("S", "B, 1, S")) if w.chance(0.6) else str
    at = fragments._position(w)
    write = w.pick(fragments._paged, fragments._cached, fragments._cached)
    keys, values = write(w, rotate(k), v, at, heads)
    visible = _visible(w, keys, at)
    out = fragments._attend(w, rotate(q), keys, values, grouped, visible)
    if w.chance(0.4):  # A later layer shares the cache.
        q = rotate(fragments._normed(w, out, "E"))
        out = fragments._attend(w, q, keys, values, grouped, visible)
    return _gated(w, out) if w.chance(0.7) else out


def _joined(w, own, shared):
    if w.chance(0.6):
        repeated = w.let(f"{shared}.expand_as({own})", f"{shared}.repeat(1, {w.scope['H']}, 1, 1)")
        return w.let(
            *[f"torch.cat([{own}, {repeated}], -1)"] * 3, f"torch.cat([{repeated}, {own}], 3)"
        )
    keys, size = w.let(f"{own}.new_zeros(*{own}.shape[:3], 2 * {own}.shape[3])"), w.scope["E"]
    w.do(f"{keys}[..., :{size}] = {own}")
    w.do(f"{keys}[..., {size}:] = {shared}")
    return keys


def _expanded(w, rows, size):
    """Any linear layer now and then, but mostly one that can be absorbed."""
    width = f"H * {size}"
    if w.chance(0.3):
        return _heads(w, fragments._linear(w, rows, width, "E"), size)
    weight = w.tensor("w", f"{width}, E", scale=0.2)
    return _heads(w, fragments._product(w, rows, weight, None), size)


def latent(w):
    own_query, query = w.operand("q", "B, H, S, E"), w.tensor("q", "B, H, S, E")
    shared, new = (w.tensor(stem, "B, 1, S, E") for stem in "kc")
    new = fragments._normed(w, new, "E") if w.chance(0.6) else new
    if w.chance(0.6):
        query, shared = map(fragments._rotation(w, w.pick("S", "B, 1, S")), (query, shared))
    at = fragments._position(w)
    shared, latents = w.pick(fragments._paged, fragments._cached)(w, shared, new, at, "1")
    rows = w.let(f"{latents}[:, 0]", f"{latents}.squeeze(1)")
    if w.chance(0.2):
        own, values = (w.let(f"{latents} @ {w.tensor('w', 'H, E, E', scale=0.2)}") for _ in "kv")
    elif w.chance(0.75):
        both = w.let(f"{_expanded(w, rows, '2 * E')}.chunk(2, -1)")
        own, values = w.let(f"{both}[0]"), w.let(f"{both}[1]")
    else:
        own, values = (_expanded(w, rows, "E") for _ in "kv")
    query = w.let(f"torch.cat([{own_query}, {query}], -1)")
    keys = _joined(w, own, shared)
    out = fragments._attend(w, query, keys, values, False, _visible(w, keys, at))
    return _gated(w, out) if w.chance(0.2) else out
