"""Quantised weights in each spelling, and what only looks like one."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check
from kernel_cases import random_words
from numerics import DEVICE, assert_within_promise, randn
from spellings import RMS_NORMS

BF16 = {"dtype": torch.bfloat16}
N, K, GROUP = 40, 128, 32


def scales(*shape, dtype=torch.bfloat16):
    return (randn(*shape).abs() / 500 + 1e-3).to(dtype)


def int8(*shape):
    return random_words(*shape, dtype=torch.int8)


def int32(*shape):
    return random_words(*shape, dtype=torch.int32)


def fp8(*shape):
    return randn(*shape, scale=50).to(torch.float8_e4m3fn)


def grouped(codes, s):
    return (codes.reshape(len(s), s.shape[1], -1).to(s.dtype) * s[..., None]).flatten(1)


def assigned(q, s):
    codes = q.new_empty((N, K), dtype=torch.int8)
    codes[:, 1::2], codes[:, 0::2] = q & 15, q >> 4
    return grouped(codes - 8, s)


def sign_extended(q, s):
    codes = torch.stack([q % 16, q // 16], -1).to(torch.int8)
    return grouped(torch.where(codes > 7, codes - 16, codes), s)


def shifts(*bounds):
    return torch.arange(*bounds, device=DEVICE, dtype=torch.int32)


def halves_of_groups(q, s):
    blocks = q.view(N, -1, GROUP // 2)
    return grouped(torch.cat([blocks & 15, blocks >> 4], -1).to(s.dtype) - 8, s)


def packed_down_columns(q, s, z):
    codes = (q[:, None] >> shifts(0, 32, 4)[:, None]).to(torch.int8) & 15
    return ((codes.reshape(-1, GROUP, N) - z[:, None].int()) * s[:, None]).reshape(K, N).T


def packed_zero_points(q, s, z):
    def unpacked(words):
        return (words[..., None] >> shifts(0, 32, 4)).to(torch.int8).flatten(1) & 15

    return grouped(unpacked(q).view(N, -1, GROUP) - (unpacked(z).T[..., None] + 1), s)


def blocks(q, s):
    return q.to(s.dtype) * s.repeat_interleave(16, 0).repeat_interleave(48, 1)[:N, :K]


def by_group():
    return scales(N, K // GROUP)


def nibbles():
    return random_words(N, K // 2), by_group()


# Each gives an (N, K) matrix of its operands.
WEIGHTS = {
    "unscaled": (lambda q: q, lambda: [int8(N, K)]),
    "per_tensor": (lambda q, s: q.to(s.dtype) * s, lambda: [int8(N, K), scales(1)[0]]),
    "by_a_number": (
        lambda q, s: (q.to(s.dtype) - 128) / 300,
        lambda: [random_words(N, K), scales(1)],
    ),
    "per_output": (lambda q, s: s[:, None] * q, lambda: [int8(N, K), scales(N)]),
    "zero_point": (
        lambda q, s, z: (q.int() - z.int()).to(s.dtype) * s,
        lambda: [random_words(N, K), scales(N, 1, dtype=torch.float32), random_words(N, 1)],
    ),
    "groups_with_an_offset": (
        lambda q, s, m: (q.view(-1, GROUP) * s.view(-1, 1) + m.view(-1, 1)).view(N, K),
        lambda: [random_words(N, K) % 16, by_group(), -8 * by_group()],
    ),
    "stored_across": (lambda q, s: (q / s).T, lambda: [int8(K, N), 1 / scales(N)]),
    "part_of_a_stack": (
        lambda q, s: (q.to(s.dtype) * s)[1].chunk(2)[1],
        lambda: [int8(3, 2 * N, K), scales(3, 2 * N, 1)],
    ),
    "fp8": (lambda q, s: q.to(s.dtype) * s, lambda: [fp8(N, K), scales(N, 1)]),
    "fp8_blocks": (blocks, lambda: [fp8(N, K), scales(3, 3, dtype=torch.float32)]),
    "low_first": (lambda q, s: grouped(torch.stack([q & 15, q >> 4], -1), s), nibbles),
    "high_first": (assigned, nibbles),
    "halves": (lambda q, s: grouped(torch.cat([q >> 4, q & 0xF], 1).int() - 8, s), nibbles),
    "halves_of_groups": (halves_of_groups, nibbles),
    "viewed_twice": (
        lambda q, s: grouped(torch.stack([q.view(torch.uint8) >> n & 15 for n in (0, 4)], -1), s),
        lambda: [int8(N, K // 2), by_group()],
    ),
    "sign_extended": (sign_extended, nibbles),
    "signed_shifts": (
        lambda q, s: grouped(torch.stack([q << 4 >> 4, q >> 4], 2), s),
        lambda: [int8(N, K // 2), by_group()],
    ),
    "eight_a_word": (
        lambda q, s: grouped((q[..., None] >> shifts(0, 32, 4) & 15) - 8, s),
        lambda: [int32(N, K // 8), by_group()],
    ),
    "eight_a_word_shuffled": (
        lambda q, s: grouped(
            torch.stack([q >> 4 * i & 15 for i in (0, 4, 1, 5, 2, 6, 3, 7)], 2), s
        ),
        lambda: [int32(N, K // 8), by_group()],
    ),
    "packed_down_columns": (
        packed_down_columns,
        lambda: [int32(K // 8, N), scales(K // GROUP, N), random_words(K // GROUP, N) % 16],
    ),
}


def product_with(weight):
    return lambda x, *operands: F.linear(x, weight(*operands).to(x.dtype))


def runs_only(compiled, *names):
    return {o.name for o in compiled.report.coverage if o.runner != "view"} == set(names)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_weight_is_read_where_it_lies(name):
    weight, operands = WEIGHTS[name]
    x = randn(1 + 2 * (list(WEIGHTS).index(name) % 2), K, **BF16)
    compiled = check(product_with(weight), x, *operands(), fused={"dequantize": 1})
    assert runs_only(compiled, "ntcompile.gemm")


def test_a_zero_point_in_int8_that_cannot_wrap_around():
    operands = int32(N, K // 8), by_group(), int32(K // GROUP, N // 8)
    check(product_with(packed_zero_points), randn(1, K, **BF16), *operands, fused={"dequantize": 1})


@pytest.mark.parametrize(
    ("product", "dynamic"),
    [
        (lambda x, weight: torch.einsum("btk,nk->btn", x, weight), False),
        (lambda x, weight: torch.einsum("nk,btk->btn", weight, x), False),
        (lambda x, weight: weight @ x[0].T, False),
        (lambda x, weight: F.linear(x[:, 1:], weight), False),
        (lambda x, weight: F.linear(x[:, 1:], weight), True),
    ],
)
def test_the_product_in_other_spellings(product, dynamic):
    x, backend = randn(2, 3, K, **BF16), Compiled()
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)

    def layer(x, q, s):
        return product(x, q.to(s.dtype) * s)

    compiled = torch.compile(layer, backend=backend)
    assert_same_function(lambda _, *rest: compiled(x, *rest), layer, x, int8(N, K), scales(N, 1))
    assert backend.report.fused == {"dequantize": 1} and backend.report.fusions == {"linear": 1}


def test_float32_keeps_its_precision():
    weight, operands = WEIGHTS["zero_point"]
    check(product_with(weight), randn(2, K) + 3, *operands(), fused={"dequantize": 1})


def test_an_infinity_keeps_its_sign():
    weight, operands = WEIGHTS["high_first"]
    x = randn(1, K, **BF16)
    x[0, 5] = torch.inf
    check(product_with(weight), x, *operands(), fused={"dequantize": 1})


def test_every_fp8_code():
    codes = (
        torch.arange(256, dtype=torch.uint8, device=DEVICE)[:, None] * torch.eye(16).to(DEVICE)[0]
    )
    codes = codes.to(torch.uint8).view(torch.float8_e4m3fn)
    check(product_with(lambda q: q), randn(1, 16), codes, fused={"dequantize": 1})


@pytest.mark.parametrize(
    "product",
    [
        lambda x, q, s: F.linear(x, q.to(x.dtype)) * s.to(x.dtype).flatten(),
        lambda x, q, s: x @ q.T.to(x.dtype) * s.view(-1)[:1],
    ],
    ids=["per_output", "sliced"],
)
def test_a_scale_after_the_product(product):
    inputs = randn(1, K, **BF16), int8(N, K), scales(N, 1, dtype=torch.float32)
    check(product, *inputs, fused={"dequantize": 1}, gone=["aten.mm"])


def looked_up(q, s):
    return s.flatten()[torch.stack([q & 15, q >> 4], -1).long()].flatten(1)


LOOK_ALIKES = {
    "every 1 elements": (lambda q, s: q * s, lambda: [int8(N, K), scales(K)]),
    "not neighbours": (lambda q, s: q * s.repeat(1, GROUP), lambda: [int8(N, K), by_group()]),
    "looked up in a table": (looked_up, nibbles),
    "differ in their sign": (
        lambda q, s: grouped(torch.stack([q & 15, q >> 4], -1), s),
        lambda: [int8(N, K // 2), by_group()],
    ),
    "not fields of 4 or 8 bits": (
        lambda q, s: grouped(torch.stack([q & 15, q >> 4], -1) - 8, s),  # In uint8, 0 - 8 is 248.
        nibbles,
    ),
    "may wrap around": (
        lambda q, z, s: (q - z) * s,
        lambda: [int8(N, K), int8(N, 1), scales(N, 1)],
    ),
    "in torch.uint8, where": (
        lambda q, z, s: ((q & 15) - (z & 15)) * s,
        lambda: [random_words(N, K), random_words(N, 1), scales(N, 1)],
    ),
    "more than 8 bits": (
        lambda q, s: grouped(torch.stack([q + 256 >> 12 & 15, q >> 4 & 15], -1), s),
        lambda: [int32(N, K // 2), by_group()],
    ),
    "packed along the outputs": (
        lambda q, s: grouped(torch.cat([q >> 4, q & 15]), s),
        lambda: [random_words(N // 2, K), by_group()],
    ),
    "inputs of the graph": (
        lambda q, s, by: grouped(q[..., None] >> by & 15, s),
        lambda: [int32(N, K // 8), by_group(), shifts(28, -4, -4)],
    ),
    "equal parts of one stored tensor": (
        lambda q, r, s: grouped(torch.stack([q & 15, r >> 4], -1), s),
        lambda: [random_words(N, K // 2), *nibbles()],
    ),
    "rounds to torch.float8_e4m3fn": (
        lambda q, s: (q * s).to(torch.float8_e4m3fn),
        lambda: [int8(N, K), scales(1).new_full((N, 1), 0.25)],
    ),
    "stored as torch.float8_e5m2": (lambda q: q, lambda: [randn(N, K).to(torch.float8_e5m2)]),
}


@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_a_look_alike_is_declined(reason):
    weight, operands = LOOK_ALIKES[reason]
    check(product_with(weight), randn(1, K, **BF16), *operands(), fused={}, declined=reason)


def mlp(weight):
    def block(x, w, *operands):
        count = len(operands) // 2
        both, down = (weight(*part).to(x.dtype) for part in (operands[:count], operands[count:]))
        gate, up = F.linear(RMS_NORMS["llama"](x, w), both).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, down)

    return block


def in_blocks(q, s):
    return (q.to(s.dtype).view(len(s), 16, -1, 32) * s[:, None, :, None]).view(q.shape)


def mlp_operands():
    return randn(64, **BF16), fp8(192, 64), scales(12, 2), fp8(64, 96), scales(4, 3)


def test_one_graph_of_two_launches_serves_every_count_of_rows():
    backend, operands, block = Compiled(inductor=True), mlp_operands(), mlp(in_blocks)
    compiled = torch.compile(block, backend=backend)
    for rows in (2, 7, 40):
        x = randn(rows, 64, **BF16)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same_function(lambda _, *rest, x=x: compiled(x, *rest), block, x, *operands)
    assert backend.compiles == 1 and backend.calls["ntcompile.gemm"] == 2
    assert runs_only(backend, "ntcompile.gemm")


def test_a_gate_that_would_split_a_block_keeps_its_own_launch():
    operands = randn(64, **BF16), fp8(48, 64), scales(3, 2)

    def gated(x, w, q, s):
        gate, up = F.linear(x, in_blocks(q, s)).chunk(2, -1)
        return F.silu(gate) * up

    check(gated, randn(1, 64, **BF16), *operands, declined="share blocks", gone=["aten.mm"])


def test_many_rows_and_training_are_left_as_they_are():
    weight, operands = WEIGHTS["per_output"]
    compiled = check(product_with(weight), randn(33, K, **BF16), *operands(), fused={})
    assert compiled.calls["aten.mm"] == 1
    x = randn(2, K, **BF16).requires_grad_()
    check(product_with(weight), x, *operands(), fused={}, declined="gradients are on")


def test_with_linear_off_the_weight_is_written_out():
    weight, operands = WEIGHTS["low_first"]
    inputs, options = (randn(1, K, **BF16), *operands()), {"ntops.disable": ["linear"]}
    assert check(product_with(weight), *inputs, options=options).calls["ntcompile.dequantize"] == 1


@torch.no_grad()
def agrees(function, exact, *inputs):
    """For operators that have no float64 form."""
    backend = Compiled()
    actual = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    assert_within_promise(actual, function(*inputs), exact)
    return backend


def test_pytorchs_int8_product():
    x, q, s = randn(2, K, **BF16), int8(N, K), scales(N)
    exact = x.double() @ q.double().T * s.double()
    assert runs_only(agrees(torch._weight_int8pack_mm, exact, x, q, s), "ntcompile.gemm")


@pytest.mark.parametrize(("depth", "rows"), [(1, 1), (2, 2), (4, 4), (4, 70)])
def test_pytorchs_int4_product_of_a_padded_weight(depth, rows, tile_packing):
    x, codes, pairs = randn(rows, K, **BF16), random_words(N, 2 * K) % 16, scales(8, N, 2)
    words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 2 * depth)
    scale, offset = pairs.double().repeat_interleave(GROUP, 0).unbind(2)
    exact = x.double() @ ((codes.T - 8.0) * scale + offset)[:K]

    def product(x, words, pairs):
        return torch._weight_int4pack_mm(F.pad(x, (0, K)), words, GROUP, pairs)

    assert runs_only(agrees(product, exact, x, words, pairs), "ntcompile.gemm")


def to_fp8(x):
    scale = x.abs().amax().float() / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8"
)
def test_fp8_activations_keep_their_rounding_and_share_a_launch():
    def linear(x, q, s):
        codes, scale = to_fp8(x)
        return torch._scaled_mm(codes, q.T, scale, s, out_dtype=torch.bfloat16)

    def both(x, q, r, s):
        return torch.cat([linear(x, q, s), linear(x, r, s)], 1)

    x, q, r, s = randn(3, K, **BF16), fp8(48, K), fp8(16, K), scales(1, dtype=torch.float32)[0]
    codes, scale = to_fp8(x)
    exact = codes.double() @ torch.cat([q.double(), r.double()]).T * scale * s
    compiled = agrees(both, exact, x, q, r, s)
    assert compiled.report.fusions == {"linear": 2, "linear_group": 1}


def pruned_codes(bits, zero, n, k):
    """Codes whose columns 3 and 200 stand for zero. Those of 4 bits come two a byte."""
    codes = torch.randint(2**bits, (n, k), device=DEVICE)
    codes[:, [3, 200]] = zero
    return (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)


def unpacked(q):
    return torch.stack([q & 15, q >> 4], -1).view(len(q), -1, 128)


# The bits of a code, the code for zero, and the weights that the codes and the scales make.
PRUNED = {
    "signed": (8, 0, lambda q, s: q.view(torch.int8).to(s.dtype) * s[:, 0] / 16),
    "signed_nibbles": (4, 0, lambda q, s: ((unpacked(q).to(torch.int8) ^ 8) - 8) * s),
    "zero_point": (8, 131, lambda q, s: (q.to(s.dtype) - 131) * s[:, 0]),
    "nibbles_less_eight": (4, 8, lambda q, s: (unpacked(q).to(s.dtype) - 8) * s),
    "offset": (4, 4, lambda q, s: unpacked(q) * s + s * -4),
    "divided": (4, 7, lambda q, s: (unpacked(q).to(s.dtype) - 7) / 37),
}


@pytest.mark.parametrize(
    ("rows", "n", "k", "dtype", "scale_dtype"),
    [
        (1, 24, 256, torch.float16, torch.float16),
        (1, 1030, 2048, torch.bfloat16, torch.float32),
        (2, 24, 256, torch.float16, torch.float32),
        (5, 24, 256, torch.bfloat16, torch.bfloat16),
    ],
    ids=["one_row", "rounds", "two_rows", "several_rows"],
)
@pytest.mark.parametrize("name", PRUNED)
@torch.no_grad()
def test_an_outlier_that_meets_only_zeros_adds_nothing(name, rows, n, k, dtype, scale_dtype):
    bits, zero, weight = PRUNED[name]

    def product(x, q, s):
        return F.linear(x, weight(q, s).flatten(1).to(x.dtype))

    compiled = torch.compile(product, backend=(backend := Compiled()))
    x = randn(rows, k, dtype=dtype, scale=0.02)
    operands = pruned_codes(bits, zero, n, k), scales(n, k // 128, 1, dtype=scale_dtype) * 8
    for outlier in (200, 6e4 if dtype == torch.float16 else 1e12):
        x[0, 3], x[0, 200] = outlier, -outlier
        assert_same_function(compiled, product, x, *operands)
    assert backend.report.fused == {"dequantize": 1}, backend.reasons
