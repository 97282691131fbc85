"""Random spellings, shapes, strides and dtypes match. Random changes to one node stay right."""

import torch
from compiled import Compiled, check
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from kernel_cases import laid_out
from numerics import DTYPES
from spellings import ATTENTIONS, COUNTS, GELU_GATES, PRODUCTS, RMS_NORMS, ROPES, SILU_GATES
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
quick = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
layouts = st.sampled_from([None, "transposed", "every_second", "offset", "packed"])


@st.composite
def calls(draw, sizes, dtypes):
    """A pattern's name, one of its spellings, and inputs for it."""
    dtype, (a, b, c, d) = draw(dtypes), (draw(sizes) for _ in range(4))
    torch.manual_seed(draw(st.integers(0, 1000)))

    def tensors(*shapes):
        return [
            laid_out(draw(layouts) if len(shape) > 1 else None, *shape, dtype=dtype)
            for shape in shapes
        ]

    def one_of(spellings):
        return spellings[draw(st.sampled_from(sorted(spellings)))]

    pattern = draw(
        st.sampled_from(["rms_norm", "rope", "silu_mul", "gelu_mul", "attention", "matmul_nnz"])
    )
    if pattern == "rms_norm":
        return pattern, one_of(RMS_NORMS), tensors((a, b, c), (c,))
    if pattern == "rope":
        return pattern, one_of(ROPES), tensors((a, b, 4 * c), (b, 4 * c), (b, 4 * c))
    if pattern == "attention":
        return pattern, one_of(ATTENTIONS), tensors((2, 2, a, d), (2, 2, b, d), (2, 2, b, c))
    if pattern == "matmul_nnz":
        product, count = one_of(PRODUCTS), one_of(COUNTS)
        inputs = [x.round_() for x in tensors((a + 4, 4 + c), (4 + c, b + 4), (b + 4,))]
        return pattern, lambda *x: (y := product(*x), count(y)), inputs
    gates = SILU_GATES if pattern == "silu_mul" else GELU_GATES
    return pattern, one_of(gates), tensors((a, b, c), (a, b, c))


@quick
@given(calls(st.integers(2, 19), st.sampled_from(DTYPES)))
def test_every_call_matches_and_agrees(call):
    pattern, function, inputs = call
    # On a GPU, SDPA pads heads of an odd size, and returns a slice of its result.
    result = function(*(x.clone() for x in inputs)) if pattern == "attention" else None
    if result is not None and result.untyped_storage().nbytes() > result.nbytes:
        check(function, *inputs, fused={}, declined="its result is padded")
    else:
        check(function, *inputs, fused={pattern: 1})


_OTHER_OPERATOR = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.sub.Tensor: aten.add.Tensor,
    aten.mul.Tensor: aten.add.Tensor,
    aten.div.Tensor: aten.mul.Tensor,
    aten.neg.default: aten.abs.default,
    aten.rsqrt.default: aten.sqrt.default,
    aten.sqrt.default: aten.rsqrt.default,
    aten.mean.dim: aten.sum.dim_IntList,
    aten.sigmoid.default: aten.tanh.default,
    aten.tanh.default: aten.erf.default,
    aten.relu.default: aten.abs.default,
    aten.ne.Scalar: aten.ge.Scalar,
    aten.gt.Scalar: aten.lt.Scalar,
}


def _changes(node):
    """Each other target, or other list of arguments, that `node` could have."""
    if node.target in _OTHER_OPERATOR:
        yield _OTHER_OPERATOR[node.target], node.args
    earlier = [other for other in node.graph.nodes if other < node]
    for index, argument in enumerate(node.args):
        others = []
        if isinstance(argument, torch.fx.Node):
            shape = getattr(argument.meta.get("val"), "shape", ())
            others = [n for n in earlier if getattr(n.meta.get("val"), "shape", None) == shape]
        elif type(argument) in (int, float):
            others = [argument - 1, argument * 3]
        elif isinstance(argument, list) and argument:
            others = [argument[::-1], [-2] if argument == [-1] else argument]
        for other in (other for other in others if other != argument):
            yield node.target, (*node.args[:index], other, *node.args[index + 1 :])


@settings(quick, max_examples=40)
@given(calls(st.just(4), st.just(torch.float32)), st.randoms(use_true_random=False))
def test_one_changed_node_agrees_whether_it_matches_or_not(call, random):
    _, function, inputs = call
    inputs = [x.contiguous().clone() for x in inputs]  # Aligned, or eager's SDPA may crash.
    module = make_fx(function, pre_dispatch=True)(*inputs)
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    changes = [(node, *change) for node in nodes for change in _changes(node)]
    random.shuffle(changes)
    for node, target, arguments in changes:
        before, (node.target, node.args) = (node.target, node.args), (target, arguments)
        module.recompile()
        try:
            expected = module(*inputs)
            break
        except (RuntimeError, IndexError, TypeError, ValueError):
            node.target, node.args = before
    else:
        return
    torch._dynamo.reset()
    actual = torch.compile(module, backend=Compiled())(*inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
