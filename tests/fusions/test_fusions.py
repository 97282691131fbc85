import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check
from numerics import DEVICE, assert_within_promise, in_float64, randn
from spellings import RMS_NORMS, ROPES

norm, rope = RMS_NORMS["llama"], ROPES["halves"]
BF16 = {"dtype": torch.bfloat16}


def weights(*shapes):
    return [randn(*shape, scale=shape[-1] ** -0.5, **BF16) for shape in shapes]


def launches(compiled):
    return {name[10:]: n for name, n in compiled.calls.items() if name.startswith("ntcompile.")}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_mlp_is_two_launches(activation, packed, rows):
    def mlp(x, w, both, bias, down):
        normed = norm(x, w)
        if packed:
            gate, up = F.linear(normed, both, bias).chunk(2, -1)
        else:
            gate, up = F.linear(normed, both[:48], bias[:48]), F.linear(normed, both[48:])
        return x + F.linear(activation(gate) * up, down)

    inputs = randn(rows, 1, 32, **BF16), *weights((32,), (96, 32), (96,), (32, 48))
    compiled = check(mlp, *inputs, gone=["aten.add", "aten.mm", "aten.addmm", "aten.clone"])
    assert launches(compiled) == {"gemm": 2}


def test_norm_that_is_also_returned_is_written_by_the_product():
    def project(x, w, q, k):
        normed = norm(x, w)
        return normed, F.linear(normed, q), F.linear(normed, k)

    compiled = check(project, randn(2, 32, **BF16), *weights((32,), (48, 32), (16, 32)))
    assert launches(compiled) == {"gemm": 1}


def test_product_that_is_also_returned_keeps_its_value():
    def project(x, gate, up):
        y, z = F.linear(x, gate), F.linear(x, up)
        return y, y + x, F.silu(y) * z

    check(project, randn(2, 32, **BF16), *weights((32, 32), (32, 32)), fused={"silu_mul": 1})


def decode_step(q, k, v, keys, values, position, cos, sin, w):
    q, k = (rope(norm(x, w), cos, sin) for x in (q, k))
    keys[:, :, position], values[:, :, position] = k, v
    mask = torch.arange(keys.shape[2], device=q.device) <= position[:, None]
    return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)


def decode_inputs():
    tokens = [randn(2, heads, 1, 16, **BF16) for heads in (4, 2, 2)]
    caches = [randn(2, 2, 200, 16, **BF16) for _ in range(2)]
    tables = [randn(2, 1, 1, 16, **BF16) for _ in range(2)]
    return *tokens, *caches, torch.tensor([130], device=DEVICE), *tables, randn(16, **BF16)


def test_decode_attention_takes_in_the_norm_the_rotation_and_the_write():
    fused = {"attention": 1, "rope": 2, "rms_norm": 2}
    compiled = check(decode_step, *decode_inputs(), fused=fused, inductor=True)
    assert launches(compiled) == {"block_mask": 1, "cached_attention": 1}


def test_lists_and_writes_under_the_cpp_wrapper():
    def step(w1, w2, *rest):
        x = decode_step(*rest).flatten(1)
        return F.linear(x, w1), F.linear(x, w2)

    inputs = *weights((8, 64), (24, 64)), *decode_inputs()
    compiled = check(step, *inputs, inductor=True, options={"cpp_wrapper": True})
    assert launches(compiled) == {"block_mask": 1, "cached_attention": 1, "gemm": 1}


def test_the_cache_is_not_cloned():
    compiled, inputs = torch.compile(decode_step, backend="ntops"), decode_inputs()
    _, (code,) = torch._inductor.utils.run_and_get_code(compiled, *inputs)
    call = next(line for line in code.splitlines() if ".ntcompile_cached_attention(" in line)
    cache_shape = "(2, 2, 200, 16)"
    assert "arg" in call
    assert not [
        line for line in code.splitlines() if "empty_strided" in line and cache_shape in line
    ]


@pytest.mark.parametrize("early", [False, True])
def test_cache_that_is_also_read(early):
    def step(q, k, v, keys, *rest):
        before = keys.clone() if early else None
        output = decode_step(q, k, v, keys, *rest)
        return output, before if early else keys * 2

    check(step, *decode_inputs(), inductor=True)


@pytest.mark.parametrize("shared", [False, True])
@torch.no_grad()
def test_caches_that_are_views_of_a_pool(shared):
    def results(step, convert=lambda tensor: tensor):
        torch.manual_seed(0)
        q, k, v, _, _, *rest = map(convert, decode_inputs())
        pools = [convert(randn(3, 2, 2, 200, 16, **BF16)) for _ in range(2)]
        return step(q, k, v, pools[0][1], pools[0 if shared else 1][2], *rest), *pools

    compiled = torch.compile(decode_step, backend=(backend := Compiled(inductor=True)))
    for tensors in zip(results(compiled), results(decode_step), results(decode_step, in_float64)):
        assert_within_promise(*tensors)
    assert backend.report.fused == {"attention": 1, "rope": 2, "rms_norm": 2}


def test_a_fusion_can_be_disabled():
    options = {"ntops.disable": ["cache_write", "rope"]}
    compiled = check(decode_step, *decode_inputs(), declined="ntops.disable", options=options)
    assert launches(compiled) == {"block_mask": 1, "attention": 1, "norm": 2}
