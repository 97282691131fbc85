import copy

import pytest
import torch
from compiled import Compiled, check
from numerics import DEVICE, assert_within_promise, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import ntcompile
from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import erase_unused
from ntcompile.ops import Attention
from ntcompile.patterns.attention import library

aten = torch.ops.aten


def multi_head(x, packed, out, **options):
    return torch.nn.functional.multi_head_attention_forward(
        x, x, x, 64, 4, packed, None, None, None, False, 0.0, out, None,
        need_weights=False, **options,
    )[0]  # fmt: skip


def inputs(dtype=torch.bfloat16):
    weights = (randn(rows, 64, dtype=dtype, scale=0.125) for rows in (192, 64))
    return randn(20, 2, 64, dtype=dtype), *weights


@pytest.mark.parametrize(
    ("masking", "dynamic"), [("none", True), ("causal", False), ("keys", True)]
)
def test_multi_head_attention(masking, dynamic):
    def attend(x, packed, out, padding):
        hidden = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)
        options = {
            "none": {},
            "causal": {"attn_mask": hidden, "is_causal": True},
            "keys": {"key_padding_mask": padding},
        }
        return multi_head(x, packed, out, **options[masking])

    padding = torch.arange(20, device=DEVICE) >= torch.tensor([[7], [20]], device=DEVICE)
    compiled = check(attend, *inputs(), padding, fused={"attention": 1}, dynamic=dynamic)
    assert not [name for name in compiled.calls if "scaled_dot_product" in name]


def test_training_keeps_pytorchs_kernel():
    trained = (x.requires_grad_() for x in inputs(torch.float32))
    check(multi_head, *trained, fused={}, declined="the backward needs the statistics")


@torch.no_grad()
def test_the_fast_path_is_named_and_can_be_turned_off():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).to(DEVICE).eval()
    x, backend = randn(2, 20, 64), Compiled()
    assert "set_fastpath_enabled" in ntcompile.explain(layer)(x).declined[0].reason
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        exact = copy.deepcopy(layer).double()(x.double())
        assert_within_promise(torch.compile(layer, backend=backend)(x), layer(x), exact)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert backend.report.fused == {"attention": 1, "layer_norm": 2}


@pytest.mark.parametrize(
    ("kernel", "arguments", "upper"),
    [
        (aten._scaled_dot_product_flash_attention, lambda bias: (0.0, True), 0),
        (aten._scaled_dot_product_efficient_attention, lambda bias: (bias, False), None),
        (aten._scaled_dot_product_efficient_attention, lambda bias: (None, False, 0.0, True), 0),
        (aten._scaled_dot_product_cudnn_attention, lambda bias: (bias, False), None),
        (aten._scaled_dot_product_cudnn_attention, lambda bias: (None, False, 0.0, True), 0),
    ],
)
def test_the_arguments_of_the_gpus_kernels_are_read(kernel, arguments, upper):
    def attend(q, k, v, bias):
        return kernel(q, k, v, *arguments(bias), scale=0.3)[0]

    with FakeTensorMode():
        tensors = [torch.empty(2, 4, 16, 16, dtype=torch.half, device=DEVICE) for _ in range(4)]
    graph = make_fx(attend, tracing_mode="fake")(*tensors).graph
    erase_unused(graph)
    found = library.match.match(*graph.find_nodes(op="call_function", target=kernel.default))
    found.rewrite(edit := Editor(found.root))
    edit.commit()
    (node,) = graph.find_nodes(op="call_function", target=Attention.overload)
    call, (*qkv, bias) = Attention.from_arguments(node.args), graph.find_nodes(op="placeholder")
    assert [call.query, call.key, call.value, call.scale, call.upper] == [*qkv, 0.3, upper]
    assert call.mask is (bias if upper is None else None)
