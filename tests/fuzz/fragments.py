"""The patterns and the decode steps in random spellings.

A fragment takes a `Writer` and returns the name of a result with B * S * D elements. B is the
batch, S the queries, T the keys, and D is H heads of E. To fuzz a new rule, add one to `FRAGMENTS`.
"""

import copy
import math

from fuzz import adapters, attention_steps, layers, packed, recurrent
from fuzz.program import Program, Writer

SDPA = "F.scaled_dot_product_attention"


def _layer_normed(w, x, weight, bias, eps):
    if w.chance(0.5):
        return w.let(f"F.layer_norm({x}, {weight}.shape, {w.pick(weight, None)}, {bias}, {eps})")
    y = w.let(x, f"{x}.to(WIDE)")
    centred = w.let(f"{y} - {y}.mean(-1, keepdim=True)")
    variance = w.let(f"{y}.var(-1, False, True)", f"{centred}.pow(2).mean(-1, keepdim=True)")
    y = w.let(
        f"{centred} * torch.rsqrt({variance} + {eps})", f"{centred} / ({variance} + {eps}).sqrt()"
    )
    return w.let(f"({y} * {weight}{f' + {bias}' * bool(bias)}).to(DTYPE)")


def _normed(w, x, width):
    eps, weight = w.pick(1e-3, 1e-6), w.tensor("w", width)
    if w.chance(0.2):
        return _layer_normed(w, x, weight, w.tensor("bias", width) if w.chance(0.7) else None, eps)
    if w.chance(0.15):
        return w.let(f"F.rms_norm({x}, {weight}.shape, {w.pick(weight, None)}, {eps})")
    y = w.let(x, f"{x}.to(WIDE)")
    squares = w.let(f"{y}.pow(2)", f"{y} * {y}", f"{y}.square()", f"{y} ** 2")
    mean = w.let(
        f"{squares}.mean(-1, keepdim=True)",
        f"{squares}.sum(-1, True) / {x}.shape[-1]",
        f"{squares}.mean(-1)[..., None]",
    )
    y = w.let(
        f"{y} * torch.rsqrt({mean} + {eps})",
        f"torch.rsqrt({eps} + {mean}) * {y}",
        f"{y} / torch.sqrt({mean} + {eps})",
        f"{y} * ({mean} + {eps}) ** -0.5",
    )
    return w.let(
        f"{weight} * {y}.to(DTYPE)",
        f"({y} * {weight}).to(DTYPE)",
        f"({y} * (1.0 + {weight}.to(WIDE))).to(DTYPE)",
        f"{y}.to(DTYPE)",
    )


def norm(w):
    shape = w.pick("B, S, D", "B, S, H, E")
    x = w.operand("x", shape)
    if w.chance(0.4):
        x = _normed(w, x, shape[-1]) if w.chance(0.3) else x
        x = w.let(f"{x} + {w.tensor('r', shape)}")
        w.program.outputs += [x] * w.chance(0.7)
    elif w.chance(0.4):  # A residual block, whose backward has several gradients to add.
        y = _normed(w, x := w.let(f"{x}.tanh()"), shape[-1])
        return w.let(f"{x} + {y}", f"{x} + {y}.sin() + {y}.cos()", f"{y} * {y}.sigmoid() - {x}")
    return _normed(w, x, shape[-1])


def _rotation(w, rows):
    """A function that rotates a tensor, so that q and k can share its tables."""
    kind = w.pick(
        "halves", "halves", "neighbours", "products", "steps", "assigned", "complex", "part"
    )
    width = "E" if kind in ("halves", "neighbours") else "E // 2"
    cos, sin = (w.tensor(stem, f"{rows}, {width}", scale=0.7) for stem in ("cos", "sin"))

    def halves(x):
        half = w.pick(f"{x}.shape[-1] // 2", None)
        parts = None if half else w.let(f"{x}.chunk(2, -1)")
        first, second = (
            (f"{x}[..., :{half}]", f"{x}[..., {half}:]") if half else (f"{parts}[0]", f"{parts}[1]")
        )
        return w.let(first), w.let(second)

    def whole(x, turned):
        return w.let(
            f"{x} * {cos} + {turned} * {sin}",
            f"{sin} * {turned} + {cos} * {x}",
            f"torch.addcmul({x} * {cos}, {turned}, {sin})",
        )

    def by_halves(x):
        a, b = halves(x)
        return whole(x, f"torch.cat([-{b}, {a}], -1)")

    def rotate(x):
        if kind == "halves":
            return by_halves(x)
        if kind == "part":
            turned, rest = halves(x)
            return w.let(f"torch.cat([{by_halves(turned)}, {rest}], -1)")
        if kind == "complex":
            numbers = f"torch.view_as_complex({x}.to(WIDE).contiguous().unflatten(-1, (-1, 2)))"
            table = f"torch.complex({cos}.to(WIDE), {sin}.to(WIDE))"
            return w.let(f"torch.view_as_real({numbers} * {table}).flatten(-2).to(DTYPE)")
        a, b = halves(x) if kind == "products" else (w.let(f"{x}[..., {i}::2]") for i in (0, 1))
        if kind == "neighbours":
            return whole(x, f"torch.stack([-{b}, {a}], -1).flatten(-2)")
        a, b = w.let(f"{a} * {cos} - {b} * {sin}"), w.let(f"{b} * {cos} + {a} * {sin}")
        if kind != "assigned":
            return w.let(f"torch.cat([{a}, {b}], -1)", f"torch.stack([{a}, {b}], -1).flatten(-2)")
        out = w.let(f"torch.empty_like({x})")
        w.do(f"{out}[..., 0::2] = {a}")
        w.do(f"{out}[..., 1::2] = {b}")
        return out

    return rotate


def rope(w):
    shape, rows = w.pick(
        ("B, H, S, E", "S"),
        ("B, H, S, E", "B, 1, S"),
        ("B, S, H, E", "S, 1"),
        ("B, S, H, E", "B, S, H"),
    )
    x, rotate = w.operand("x", shape), _rotation(w, rows)
    if w.chance(0.4):
        w.program.outputs.append(rotate(w.tensor("k", shape)))
    return rotate(x)


def _gated(w, g, u):
    return w.let(
        f"F.silu({g}) * {u}",
        f"{u} * F.silu({g})",
        f"{g} * torch.sigmoid({g}) * {u}",
        f"{g} / (1 + torch.exp(-{g})) * {u}",
        f"(F.silu({g}.to(WIDE)) * {u}.to(WIDE)).to(DTYPE)",
        f"({u}.clamp(-1.5, 1.5) + 1) * ({g} * torch.sigmoid({g} * 1.702))",
        f"F.gelu({g}) * {u}",
        f"{u} * F.gelu({g}, approximate='tanh')",
        f"{g} * 0.5 * (1 + torch.erf({g} / {math.sqrt(2)})) * {u}",
    )


def gate(w):
    if w.stream or w.chance(0.6):
        return _gated(w, w.operand("g", "B, S, D"), w.tensor("u", "B, S, D"))
    both = w.tensor("x", "B, S, 2 * D")
    if w.chance(0.5):
        return _gated(w, w.let(f"{both}[..., ::2]"), w.let(f"{both}[..., 1::2]"))
    parts = w.let(f"{both}.chunk(2, -1)")
    return _gated(w, w.let(f"{parts}[0]"), w.let(f"{parts}[1]"))


def _product(w, x, weight, bias):
    added = f" + {bias}" * bool(bias)
    if w.chance(0.75):
        return w.let(f"F.linear({x}, {weight}, {bias})", f"{x} @ {weight}.T{added}")
    return w.let(
        f"torch.einsum('...k,nk->...n', {x}, {weight}){added}",
        f"torch.einsum('nk,...k->...n', {weight}, {x}){added}",
        f"{x} @ {weight}.T.expand(*{x}.shape[:-2], -1, -1){added}",
    )


def counts(w):
    w.program.outputs += [w.stream] * bool(w.stream)
    shape, leading = w.pick(("B * S, 16", "0"), ("B, S, 16", "(0, 1)"))
    a, bias = w.tensor("a", shape, "integers"), w.tensor("bias", "D", "integers")
    if w.chance(0.5):
        y = _product(w, a, w.tensor("b", "D, 16", "integers"), w.pick(bias, None))
    else:
        y = w.let(f"{a} @ {w.tensor('b', '16, D', 'integers')}" + w.pick("", f" + {bias}"))
    y = w.let(y, f"{y}.relu()", f"{y}.clamp(min=0)", f"F.relu({y}).square()")
    if w.chance(0.15):
        y = w.let(f"{y} * {w.tensor('u', shape.replace('16', 'D'), 'integers')}")
    for _ in range(w.pick(1, 1, 2, 3)):
        w.program.outputs.append(_count(w, y, shape.replace("16", "1"), leading))
    return w.let(y, f"{y} / 16")


def _count(w, y, column, leading):
    limit = w.tensor("limit", "D", "integers") if w.chance(0.15) else w.pick(0, 0, 1.5, -2)
    flags = w.let(
        f"{y} != 0", f"{y}.bool()", f"{y} == 0", f"{y} > {limit}", f"{y}.abs() >= {limit}",
        f"~({y} < {limit})", f"torch.where({y} > {limit}, 0, 1)", f"1 - ({y} > {limit}).int()",
    )  # fmt: skip
    if w.chance(0.25):
        rows = w.tensor("rows", column, "integers")
        flags = w.let(
            f"{flags} & ({rows} > 0)", f"{flags} * {rows}.long()", f"{flags} * {rows}",
            f"{flags}.masked_fill({rows} > 0, 0)", f"torch.where({rows} > 0, {flags}, 0)",
        )  # fmt: skip
    if w.chance(0.15):
        first, second = (w.pick("sum", "sum", "any", "all") for _ in range(2))
        keeps = w.pick(False, True)
        return w.let(f"{flags}.{first}(0, {keeps}).{w.pick(first, first, second)}({w.pick(0, -1)})")
    dims = w.pick(leading, leading, "-1", "None")
    return w.let(
        f"torch.count_nonzero({w.pick(y, flags)}, {dims})",
        f"{flags}.sum({dims}, keepdim=True)",
        f"{flags}.sum({dims}, dtype=torch.int32)",
        f"{flags}.float().mean({dims})",
        f"{flags}.any({dims})",
        f"{flags}.all({dims})",
    )


def loss(w):
    classes = w.pick("40", "64", "77", "77")
    x, weight = w.operand("x", "B, S, D"), w.tensor("w", f"{classes}, D", scale=0.2)
    bias = w.tensor("bias", classes) if w.chance(0.3) else None
    labels = w.input("labels", f"integers({w.random.randrange(1000)}, B, S).long() * 7 + 14")
    logits = w.let(f"F.linear({x}, {weight}, {bias})", f"{x} @ {weight}.T + {bias or 0}")
    logits = w.let(logits, f"{logits}.to(WIDE)")
    logits = w.let(logits, logits, f"{logits} / 0.7", f"torch.tanh({logits} * 0.5) * 3")
    if w.scope["S"] > 1 and w.chance(0.3):
        logits, labels = w.let(f"{logits}[:, :-1]"), w.let(f"{labels}[:, 1:]")
    if w.chance(0.2):
        logits, labels = w.let(f"{logits}.swapaxes(0, 1)"), w.let(f"{labels}.T")
    if is_normalised := w.chance(0.4):
        logits = w.let(f"{logits}.log_softmax(-1)", f"F.log_softmax({logits}.mT, 1).mT")
    given = w.pick(
        f"{logits}.flatten(0, 1), {labels}.flatten()",
        f"{logits}.mT, {labels}",
        f"{logits}.transpose(1, 2), {labels}",
    )
    options = f"reduction='{w.pick('mean', 'sum', 'none')}', ignore_index={w.pick(-100, 0, 7)}"
    losses = [f"F.cross_entropy({given}, {options}, label_smoothing={w.pick(0.0, 0.0, 0.2)})"]
    if is_normalised:
        losses += [f"F.nll_loss({given}, {options})", f"{logits}.gather(2, {labels}[..., None])"]
        rows = f"arange({labels}.shape[0])[:, None], arange({labels}.shape[1])"
        losses += [
            f"{logits}[{rows}, {labels} - 7]",
            f"{logits}.take_along_dim({labels}[..., None], 2)",
        ]
    w.program.outputs.append(w.let(*losses))
    return x


def _visible(w, q, k, leading):
    """A bool mask that broadcasts against the scores."""
    rows, keys = f"arange({q}.shape[-2])[:, None]", f"arange({k}.shape[-2])"
    if w.chance(0.4):
        ones = f"torch.ones({q}.shape[-2], {k}.shape[-2], dtype=torch.bool, device=DEVICE)"
        return w.let(
            f"{ones}.tril()",
            f"~{ones}.triu(1)",
            f"{ones}.tril({k}.shape[-2] - {q}.shape[-2])",
            f"{keys} <= {rows}",
            f"({keys} <= {rows}) & ({rows} - {keys} < 3)",
        )
    seed = w.random.randrange(1000)
    masks = (
        "(arange(T) < T - 2)[None]",
        "arange(T) <= arange(S)[:, None]",
        "(arange(T) < T - 1) & (arange(S)[:, None] != 0)",
        f"integers({seed}, S, T) > -2",
        f"integers({seed}, {leading}S, T) > -2",
    )
    return w.input("mask", w.pick(*masks))


def _additive(w, q, visible):
    fill = w.pick("-math.inf", "torch.finfo(STORED).min", "-10000.0")
    return w.let(f"torch.where({visible}, {q}.new_zeros(()), {fill})")


def _sdpa(w, q, k, v, visible, bias, extra=""):
    mask = w.pick(visible, visible, visible, bias) or bias
    if mask and mask == visible and w.chance(0.3):
        mask = (
            w.let(f"{bias}.masked_fill(~{visible}, -math.inf)")
            if bias
            else _additive(w, q, visible)
        )
    extra += w.pick("", "", ", scale=0.3") + ", dropout_p=1e-12" * w.chance(0.08)
    if mask is None:
        return w.let(
            f"{SDPA}({q}, {k}, {v}, is_causal={w.scope['S'] > 1 and w.chance(0.5)}{extra})"
        )
    if w.scope[mask].shape[-2] > 4 and w.chance(0.25):
        queries, masks = w.let(f"{q}.chunk(2, -2)"), w.let(f"{mask}.chunk(2, -2)")
        parts = (f"{SDPA}({queries}[{i}], {k}, {v}, {masks}[{i}]{extra})" for i in (0, 1))
        return w.let(f"torch.cat([{', '.join(parts)}], -2)")
    return w.let(f"{SDPA}({q}, {k}, {v}, {mask}{extra})")


def _spelled_out(w, q, k, v, visible, bias):
    scores = w.let(
        f"{q} @ {k}.mT",
        f"{q} @ {k}.mT * 0.25",
        f"{q} @ {k}.transpose(-2, -1) / 3.0",
        f"{q} @ {k}.mT / math.sqrt({q}.shape[-1])",
        f"({q} * 0.3) @ {k}.mT",
        f"torch.einsum('...qd,...kd->...qk', {q}, {k}) * 0.2",
    )
    if w.scope[q].ndim == 4 and w.chance(0.12):
        scales = w.tensor("scales", f"{w.scope[q].shape[1]}, 1, 1", scale=0.3)
        scores = w.let(f"{scores} * {scales}", f"{scores} / ({scales}.abs() + 1)")
    steps = [f"{{0}} + {bias}"] * bool(bias)
    if visible and w.chance(0.25):
        steps.append(f"{{0}} + {_additive(w, q, visible)}")
    elif visible:
        fill = w.pick("-math.inf", "-math.inf", "torch.finfo(STORED).min", "-10000.0")
        steps.append(
            w.pick(
                f"{{0}}.masked_fill(~{visible}, {fill})", f"torch.where({visible}, {{0}}, {fill})"
            )
        )
    for step in ("torch.tanh({0} / 2.0) * 2.0", "{0} / 0.7", "{0} - 0.25"):
        if w.chance(0.15):
            steps.insert(w.random.randint(0, len(steps)), step)
    for step in steps:
        scores = w.let(step.format(scores))
    if w.chance(0.1):
        shares = w.let(f"({scores} - {scores}.amax(-1, keepdim=True)).exp()")
        weights = w.let(f"{shares} / {shares}.sum(-1, keepdim=True)")
    elif w.chance(0.08):
        sinks = f"{w.tensor('sinks', '1')}.expand_as({scores}[..., :1])"
        weights = w.let(f"torch.cat([{scores}, {sinks}], -1).softmax(-1)[..., :-1]")
    else:
        weights = w.let(f"{scores}.softmax(-1)", f"F.softmax({scores}, -1, dtype=WIDE).to(DTYPE)")
    if w.chance(0.1):
        weights = w.let(f"F.dropout({weights}, 1e-12)")
    return w.let(
        f"{weights} @ {v}",
        f"{weights} @ {v}",
        f"torch.einsum('...qk,...kd->...qd', {weights}, {v})",
    )


def _attend(w, q, k, v, grouped, visible, bias=None):
    library = w.chance(0.45)
    if grouped and library and w.chance(0.6):
        return _sdpa(w, q, k, v, visible, bias, ", enable_gqa=True")
    if grouped:
        repeat = w.pick(
            "{}.repeat_interleave(2, 1)", "{}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)"
        )
        k, v = w.let(repeat.format(k)), w.let(repeat.format(v))
    return (_sdpa if library else _spelled_out)(w, q, k, v, visible, bias)


def attention(w):
    leading = w.pick("B, H, ", "B, H, ", "B, H, ", "B * H, ", "")
    if not leading:  # One head has too few elements to pass on.
        w.program.outputs += [w.stream] * bool(w.stream)
    q = w.operand("q", f"{leading}S, E") if leading else w.tensor("q", "S, E")
    grouped = leading == "B, H, " and w.chance(0.3)
    k, v = (w.tensor(stem, f"{'B, H // 2, ' if grouped else leading}T, E") for stem in "kv")
    visible = _visible(w, q, k, leading) if w.chance(0.65) else None
    bias = w.tensor("bias", w.pick("S, T", f"{leading}S, T")) if w.chance(0.35) else None
    out = _attend(w, q, k, v, grouped, visible, bias)
    if visible and w.chance(0.2):
        out = w.let(f"{out}.nan_to_num()", f"torch.where({visible}.any(-1, True), {out}, 0.0)")
    if not leading:
        w.program.outputs.append(out)
        return None
    return w.let(out, f"{out}.transpose(1, 2).flatten(2)") if leading == "B, H, " else out


def _codes(w, shape, depth):
    """Codes of about unit size, as a tensor of `shape` with a last dimension of `depth`."""

    def stored(count, dtype):
        seed = w.random.randrange(1000)
        name = w.input("codes", f"words({seed}, {shape}, {depth} // {count}, dtype=torch.{dtype})")
        w.program.before.append(f"torch._dynamo.mark_static_address({name})")
        return name

    kind = w.pick("bytes", "bytes", "nibbles", "nibbles", "nibbles", "words", "fp8")
    if kind == "fp8":  # Without the top of the range, where the NaNs are.
        name = stored(1, "uint8")
        w.program.inputs[name] = f"({w.program.inputs[name]} & 191).view(torch.float8_e4m3fn)"
        w.scope[name] = eval(w.program.inputs[name], w.scope)
        return w.let(f"{name}.to(DTYPE)")
    if kind == "bytes":
        return w.let(f"{stored(1, w.pick('int8', 'uint8'))}.to(DTYPE) / 128")
    if kind == "words":
        by = w.pick("arange(8) * 4", "28 - 4 * arange(8)", "arange(8) * 3")
        codes = w.let(f"({stored(8, 'int32')}[..., None] >> {by} & 15).flatten(-2)")
    else:
        q = stored(2, w.pick("uint8", "uint8", "int8"))
        low, high = w.let(f"{q} & 15", f"{q} % 16"), w.let(f"{q} >> 4", f"{q} >> 4 & 15")
        pair = w.pick(f"[{low}, {high}]", f"[{high}, {low}]")
        codes = w.let(f"torch.stack({pair}, -1).flatten(-2)", f"torch.cat({pair}, -1)")
    if w.chance(0.15):
        zero = w.input("zeros", f"words({w.random.randrange(1000)}, {shape}, 1, dtype=torch.int8)")
        zero = w.let(f"{zero} & 15", f"{zero} >> 4", zero)
        codes = w.let(f"{codes}.to(torch.int8) - {zero}")
    centred = w.pick(
        "{}.to(DTYPE) - 8", "({}.int() - 8).to(DTYPE)", "(({}.to(torch.int8) ^ 8) - 8).to(DTYPE)"
    )
    return w.let(f"({centred.format(codes)}) / 8")


def _dequantised(w, shape, depth):
    weight, size = _codes(w, shape, depth), w.pick(8, 8, 4, None)
    steps = w.pick(["*"], ["*"], ["-", "*"], ["*", "+"])
    for sign in steps:
        operand = w.tensor("s", f"{shape}, {f'{depth} // {size}' if size else '1'}", scale=0.2)
        if size is None:
            weight = w.let(f"{weight} {sign} {operand}")
        else:
            weight = w.let(
                f"{weight} {sign} {operand}.repeat_interleave({size}, -1)",
                f"({weight}.unflatten(-1, (-1, {size})) {sign} {operand}[..., None]).flatten(-2)",
            )
    return weight


def _linear(w, x, width, depth):
    bias = w.tensor("bias", width) if w.chance(0.3) else None
    if w.chance(0.15):
        return _product(w, x, _dequantised(w, width, depth), bias)
    if w.chance(0.2):
        return w.let(f"{x} @ {w.tensor('w', f'{depth}, {width}', scale=0.2)}")
    weight = w.tensor("w", f"{width}, {depth}", scale=0.2)
    if w.chance(0.1):
        w.program.inputs[weight] += ".to(WIDE) * 1.001"
        weight = w.let(f"{weight}.to(DTYPE)")
    elif w.chance(0.3):  # A static input may be preloaded, and keeps its sizes when others change.
        w.program.before.append(f"torch._dynamo.mark_static_address({weight})")
    y = _product(w, x, weight, bias)
    if w.chance(0.12):
        down, up = w.tensor("a", f"4, {depth}", scale=0.2), w.tensor("b", f"{width}, 4")
        shift = w.tensor("bias", width) if w.chance(0.3) else None
        for name in filter(None, (down, up, shift)):
            w.program.inputs[name] += ".to(WIDE)"
            w.scope[name] = w.scope[name].float()
        y = w.let(
            f"({y} + F.linear(F.linear({x}.to(WIDE), {down}), {up}, {shift}) * 0.5).to(DTYPE)"
        )
    return y


def _projected(w, x, residual, depth):
    y = _linear(w, x, "D", depth)
    if w.chance(0.25):
        y = w.let(f"{y} * 0.22", f"{y} / 3.0", f"{w.tensor('scale', 'D')} * {y}")
    return w.let(y, f"{residual} + {y}", f"{y} + {residual}")


def mlp(w):
    x = w.operand("x", "B, S, D")
    if w.chance(0.15):
        x = w.let(f"{_normed(w, x, 'D')} + {w.tensor('r', 'B, S, D')}")
    normed = _normed(w, x, "D") if w.chance(0.5) else x
    if w.chance(0.15):  # The norm is the residual too, as in BERT.
        x = normed
    if w.chance(0.2):
        return _projected(w, normed, x, "D")
    if w.chance(0.3):
        y = _linear(w, normed, "48", "D")
        y = w.let(
            f"F.gelu({y})",
            f"F.gelu({y}, approximate='tanh')",
            f"F.silu({y})",
            f"{y}.relu()",
            f"{y}.relu() ** 2",
        )
        return _projected(w, y, x, "48")
    if w.chance(0.3):
        parts = w.let(f"{_linear(w, normed, '96', 'D')}.chunk(2, -1)")
        g, u = w.let(f"{parts}[0]"), w.let(f"{parts}[1]")
    else:
        g, u = (_linear(w, normed, "48", "D") for _ in "gu")
    return _projected(w, _gated(w, g, u), x, "48")


def sparse_decoder(w):
    x = w.operand("x", "B, S, D")
    hidden = w.let(f"{x}.relu()", f"({x} - 1).relu() ** 2", f"{x}.clamp(min=0) * {x}")
    width = w.pick("D", "40", "600")  # The last is wider than a tile.
    y = w.let(f"{hidden} @ {w.tensor('w', f'D, {width}', scale=0.2)}")
    w.program.outputs.append(w.let(y, f"{y} + {w.tensor('bias', width)}", f"F.gelu({y})"))
    if w.chance(0.4):
        marked, mask = (
            w.let(f"{y}.clone()", f"{y} * 2"),
            w.let(f"{x}[..., 0] > 0", f"{x}[:, 0, 0] > 0"),
        )
        w.do(f"{marked}[{mask}] = {w.tensor('row', width)}")
        w.program.outputs.append(marked)
    return x


def _routed(w):
    """Two of four experts for each token, and their shares."""
    if w.chance(0.5):
        ids = w.input("ids", f"integers({w.random.randrange(1000)}, B * S, 2).long() + 1")
        return w.let(ids, f"{ids}.clamp(0, 3)", f"{ids} % 4"), w.tensor("shares", "B * S, 2")
    # A token's logits are far apart, so that no rounding decides.
    order = f"randn({w.random.randrange(1000)}, B * S, 4).argsort(-1)"
    logits = w.input("logits", f"{order}.to(DTYPE) / 2")
    scores = w.let(logits, f"{logits}.softmax(-1)", f"{logits}.to(WIDE).sigmoid()")
    best = w.let(f"{scores}.topk(2)")
    shares, ids = w.let(f"{best}[0]"), w.let(f"{best}[1]")
    shares = w.let(shares, f"{shares}.softmax(-1)", f"{shares} / {shares}.sum(-1, keepdim=True)")
    return ids, w.let(f"{shares}.to(DTYPE)")


def _stack(w, width, depth, quantised=False):
    if quantised:
        return _dequantised(w, f"4, {width}", depth)
    if w.chance(0.15):
        return packed.reordered_stack(w, width, depth)
    if w.chance(0.3):
        return w.let(f"{w.tensor('w', f'4, {depth}, {width}', scale=0.2)}.mT")
    return w.tensor("w", f"4, {width}, {depth}", scale=0.2)


def _expert(w, rows, ids, multiply):
    def project(rows, width, depth):
        y = multiply(rows, width, depth)
        return w.let(f"{y} + {w.tensor('bias', f'4, {width}')}[{ids}]") if w.chance(0.3) else y

    if w.chance(0.25):
        y = project(rows, "16", "D")
        hidden = w.let(f"F.gelu({y})", f"{y}.relu() ** 2", f"F.silu({y})")
    elif w.chance(0.6):
        both = project(rows, "32", "D")
        parts = w.pick(("[..., :16]", "[..., 16:]"), ("[..., ::2]", "[..., 1::2]"))
        hidden = _gated(w, *(w.let(both + part) for part in w.pick(parts, parts[::-1])))
    else:
        hidden = _gated(w, project(rows, "16", "D"), project(rows, "16", "D"))
    return project(hidden, "D", "16")


def _gathered_experts(w, x, ids, shares):
    quantised = w.chance(0.2)

    def multiply(rows, width, depth):
        """`rows` is (tokens, 1 or 2, depth)."""
        stack = _stack(w, width, depth, quantised)
        return w.let(
            f"({stack}[{ids}] @ {rows}[..., None])[..., 0]",
            f"({rows}[:, :, None] @ {stack}[{ids}].mT).squeeze(2)",
            f"torch.einsum('tai,taoi->tao', {rows}, {stack}[{ids}])",
        )

    y = _expert(w, w.let(f"{x}[:, None]"), ids, multiply)
    return w.let(
        f"({y} * {shares}[..., None]).sum(1)",
        f"torch.einsum('tai,ta->ti', {y}, {shares})",
        w.pick(f"{y}.mean(1)", f"{y}.sum(1)", f"{y}[:, 0] * {shares}[:, :1] + {y}[:, 1]"),
    )


def _sorted_experts(w, x, ids, shares, rounds):
    pairs = w.let(f"({w.pick(ids, ids, f'({ids} + 1)')} % 4).flatten().sort()")
    ids, order = w.let(f"{pairs}[0]"), w.let(f"{pairs}[1]")
    counts = w.let(
        f"torch.histc({ids}.float(), 4, 0, {w.pick(3, 3, 4)})",
        f"F.one_hot({ids}, 4).sum(0)",
        f"{ids}.new_zeros(4).scatter_add(0, {ids}, torch.ones_like({ids}))",
    )
    summed = f"{counts}.cumsum(0, dtype=torch.int32)"
    offsets = w.let(summed, summed, f"torch.searchsorted({ids}, arange(4), right=True).int()")

    def multiply(rows, width, depth):
        return w.let(f"grouped_mm({rows}, {_stack(w, width, depth)}.mT, {offsets})")

    token = w.let(f"{order} // 2", f"arange(len({x})).repeat_interleave(2)[{order}]")
    rows = w.let(f"{x}[{token}]", f"{x}.repeat_interleave(2, 0)[{order}]")
    y = _expert(w, packed.rounded_by_expert(w, rows, ids) if rounds else rows, ids, multiply)
    y = w.let(f"{y} * {shares}.flatten()[{order}][:, None]")
    if w.chance(0.4):
        start = w.let(x, f"torch.zeros_like({x})")
        return w.let(
            f"{start}.index_add(0, {token}, {y})",
            f"{start}.scatter_add(0, {token}[:, None].expand_as({y}), {y})",
        )
    inverse = w.let(
        f"{order}.argsort()", f"torch.empty_like({order}).index_put(({order},), arange(len({y})))"
    )
    return w.let(f"{y}[{inverse}].unflatten(0, (-1, 2)).sum(1)")


def experts(w):
    # PyTorch traces a grouped product in no other dtype.
    is_sorted = w.program.dtype == "bfloat16" and w.chance(0.6)
    if rounds := is_sorted and w.chance(0.3):
        w.program.outputs += [w.stream] * bool(w.stream)
    x = w.tensor("x", "B, S, D", "integers") if rounds else w.operand("x", "B, S, D")
    x = w.let(f"{x}.flatten(0, 1)")
    routing = _routed(w)
    total = (
        _sorted_experts(w, x, *routing, rounds) if is_sorted else _gathered_experts(w, x, *routing)
    )
    return w.let(total, f"{x} + {total}")


def _position(w):
    if w.scope["S"] > 1:
        first = w.input("first", "torch.tensor(min(T - S, 2), device=DEVICE)")
        return w.let(
            f"arange({w.size('S')}) + {first}", f"(arange({w.size('S')}) + {first}).flip(0)"
        )
    if w.chance(0.5):
        return w.input("at", "torch.tensor([(T // 2 + call) % T], device=DEVICE)")
    ids = w.input("ids", "torch.tensor([[T // 2]], device=DEVICE)")
    ids = w.let(ids, f"{ids}.T", f"{ids}[0]")
    if w.chance(0.6):
        ids = w.let(f"{ids} + {w.input('offset', 'torch.tensor(1, device=DEVICE)')}")
    return w.let(f"{ids}.flatten()", f"{ids}.view(1)")


def _cached(w, k, v, at, heads):
    """The keys and the values, after their caches have been written."""
    layout = w.pick("own", "own", "own", "tokens_first", "pool", "larger")
    if layout == "pool":
        pool = w.tensor("pool", f"2, B, {heads}, T, E")
        caches = [w.let(f"{pool}[{index}]") for index in (0, 1)]
    elif layout == "tokens_first":
        caches = [w.let(f"{w.tensor('cache', f'B, T, {heads}, E')}.transpose(1, 2)") for _ in "kv"]
    else:
        shape = f"{'B + 1' if layout == 'larger' else 'B'}, {heads}, T, E"
        caches = [w.let(f"{w.tensor('cache', shape)}[:{k}.shape[0]]") for _ in "kv"]
    writes = [
        "{0}.index_copy_(2, {1}, {2})",
        "{0}[:, :, {1}] = {2}",
        "{0}.transpose(1, 2)[:, {1}] = {2}.transpose(1, 2)",
        "{0}.scatter_(2, {1}[:, None].expand_as({2}), {2})",
        "{0}[arange(len({2}))[:, None], :, {1} - arange(len({2}))[:, None] % 8] = "
        "{2}.transpose(1, 2)",
    ]
    if w.scope["S"] == 1:
        writes.append("{0}.copy_(torch.cat([{0}[:, :, 1:], {2}], 2))")
        writes.append("{0}.copy_({0}.roll(-1, 2).index_copy_(2, {1}, {2}))")
    write = w.pick(*writes[:2], *writes)
    for cache, new in zip(caches, (k, v)):
        w.do(write.format(cache, at, new))
    return caches


def _paged(w, k, v, at, heads):
    """As `_cached`, in pools of pages."""
    size = w.pick(1, 2, 4)
    listed = f"-(-T // {size})"
    table = w.input("table", f"(arange(B * {listed}).flip(0) + 1).view(B, -1)")
    slots = w.let(f"{table}[:, {at} // {size}] * {size} + {at} % {size}")
    places = w.let(f"arange({table}.shape[1] * {size})")
    write = w.pick(
        f"{{0}}[{slots} // {size}, {slots} % {size}] = {{1}}.transpose(1, 2)",
        f"{{0}}.flatten(0, 1)[{slots}] = {{1}}.transpose(1, 2)",
        f"{{0}}.flatten(0, 1).index_copy_(0, {slots}.flatten(), "
        "{1}.transpose(1, 2).flatten(0, 1))",
    )
    read = w.pick(
        f"{{0}}[{table}].flatten(1, 2)",
        f"{{0}}[{table}[:, {places} // {size}], {places} % {size}]",
        f"{{0}}.flatten(0, 1)[{table}[:, {places} // {size}] * {size} + {places} % {size}]",
    )
    pools = [w.tensor("pool", f"B * {listed} + 1, {size}, {heads}, E") for _ in "kv"]
    for pool, new in zip(pools, (k, v)):
        w.do(write.format(pool, new))
    return [w.let(f"{read.format(pool)}.transpose(1, 2)") for pool in pools]


def cached_attention(w):
    grouped = w.chance(0.5)
    heads = "H // 2" if grouped else "H"
    if w.chance(0.25):
        x = w.operand("x", "B, S, D")
        projections = [_linear(w, x, f"{n} * E", "D") for n in ("H", heads, heads)]
        q, k, v = (
            w.let(f"{y}.unflatten(-1, (-1, {w.scope['E']})).transpose(1, 2)") for y in projections
        )
    else:
        q = w.operand("q", "B, H, S, E")
        k, v = (w.tensor(stem, f"B, {heads}, S, E") for stem in "kv")
    if w.chance(0.2):
        q, k = _normed(w, q, "E"), _normed(w, k, "E")
    if w.chance(0.4):
        q, k = map(_rotation(w, w.pick("S", "B, 1, S")), (q, k))
    at = _position(w)
    keys, values = (_paged if w.chance(0.25) else _cached)(w, k, v, at, heads)
    visible = w.let(f"arange({keys}.shape[2]) <= {at}[:, None]") if w.chance(0.75) else None
    return _attend(w, q, keys, values, grouped, visible)


def users_pattern(w):
    """The formula of `prelude.users_pattern`."""
    x, y = w.operand("x", "B, S, D"), w.tensor("y", "B, S, D")
    w.program.has_users_pattern = True
    bent = w.let(f"torch.tanh({x} * 0.5 + {y})", f"({y} + 0.5 * {x}).tanh()")
    return w.let(f"{bent} * {x} - {x}.mean(-1, keepdim=True)", f"{x} * {bent} - {x}.mean(2, True)")


# Each fragment's weight in a program of many tokens, and in a decode step.
FRAGMENTS = {
    attention: (6, 1),
    norm: (2, 1),
    rope: (2, 0.5),
    gate: (1.5, 0.5),
    counts: (1.2, 0),
    loss: (1, 0),
    mlp: (0.7, 4),
    cached_attention: (0.8, 5),
    attention_steps.normed_and_gated: (0.2, 1.2),
    attention_steps.latent: (0.2, 1.2),
    experts: (0.7, 1.5),
    layers.sandwich: (0.5, 1.5),
    layers.shared_experts: (0.3, 1.2),
    packed.declared: (0.4, 1.2),
    adapters.mixed: (0.3, 0.8),
    recurrent.conv: (0.4, 0.6),
    recurrent.recurrence: (0.4, 2),
    sparse_decoder: (0.2, 0.6),
    users_pattern: (0.6, 0.2),
}


def write(random):
    """A program of one to three fragments. Sizes are few, so that kernels are reused."""
    decode = random.random() < 0.3
    queries = 1 if decode else random.choice([8, 8, 5])
    keys = random.choice([8, 8, 8, 8, 11, 11, 70] if queries > 1 else [8, 8, 11, 150])
    sizes = {
        "B": random.choice([1, 1, 2, 3] if decode else [1, 1, 2]),
        "S": queries,
        "T": keys,
        "H": 2,
        "E": random.choice([16, 16, 8]),
        "D": "H * E",
    }
    halves = ["bfloat16", "bfloat16", "float16"]
    dtype = random.choice(["float32"] * (3 if decode else 7) + halves)
    if sizes["B"] == 3 and dtype != "float32":  # These reach other kernels with more rows.
        sizes["B"] = copy.copy(random).choice([3, 12, 20, 40])
    writer = Writer(Program(dtype, {name: str(size) for name, size in sizes.items()}), random)
    weights = [pair[decode] for pair in FRAGMENTS.values()]
    for fragment in random.choices(list(FRAGMENTS), weights, k=random.choice([1] * 7 + [2, 2, 3])):
        writer.stream = fragment(writer)
    writer.program.outputs += [writer.stream] * bool(writer.stream)
    return writer.program
