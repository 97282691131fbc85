"""Compile a function, and hold it to the promises: values, layouts, mutations and counts."""

import copy
import dataclasses
import re
from collections import Counter

import torch
from numerics import assert_within_promise, in_float64
from torch._functorch.aot_autograd import make_boxed_func
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ntcompile import Report
from ntcompile.backend import compile_graph
from ntcompile.ops import Normalize


def without_codegen(module, *_, **__):
    """Runs a graph as it is. As from Inductor's code, autograd gets no result that is a view."""

    def run(*inputs):
        return tree_map_only(
            torch.Tensor, lambda t: t.detach() if t._is_view() else t, module.forward(*inputs)
        )

    return make_boxed_func(run)


@dataclasses.dataclass
class Compiled:
    """The backend, keeping its report and its graphs.

    Without `inductor`, the rewritten graph runs as it is, which saves compiling C++.
    """

    inductor: bool = False
    report: Report = dataclasses.field(default_factory=Report)
    # How many of Dynamo's graphs were compiled, and the graphs that they became.
    compiles: int = 0
    graphs: list = dataclasses.field(default_factory=list)

    def __call__(self, module, inputs, mode=None, options=None):
        def keep(module, *args, **kwargs):
            self.graphs.append(list(module.graph.nodes))
            if self.inductor:
                return compile_fx_inner(module, *args, **kwargs)
            return without_codegen(module)

        found = Report()
        options = {"ntops.force": True, **(options or {})}
        if not self.inductor:  # Only Inductor can run a padded product's views.
            options["shape_padding"] = False
        compiled = compile_graph(module, inputs, mode, options, found, inner_compile=keep)
        self.report._add(found)
        self.compiles += 1
        return compiled

    @property
    def calls(self):
        """How often each operator is called, as in `aten.mm` or `ntcompile.gemm`."""
        nodes = (node for graph in self.graphs for node in graph)
        targets = (n.args[0] if n.target is auto_functionalized_v2 else n.target for n in nodes)
        return Counter(str(getattr(target, "overloadpacket", target)) for target in targets)

    @property
    def norms(self):
        """The calls of our norm."""
        nodes = (node for graph in self.graphs for node in graph)
        return [Normalize.from_arguments(n.args) for n in nodes if n.target is Normalize.overload]

    @property
    def reasons(self):
        return " / ".join(declined.reason for declined in self.report.declined)


def _copy(value):
    """A copy with the same strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)


def _aligned_copy(value):
    """The same strides at offset zero. On a GPU, eager's SDPA crashes on a misaligned tensor."""
    if not isinstance(value, torch.Tensor) or not value.storage_offset():
        return _copy(value)
    storage = value.untyped_storage()[value.storage_offset() * value.itemsize :].clone()
    moved = value.detach().new_empty(0).set_(storage, 0, value.shape, value.stride())
    return moved.requires_grad_(value.requires_grad)


def _results(function, inputs):
    """The outputs, the inputs afterwards, and the gradients of any that need one."""
    trained = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    with torch.set_grad_enabled(bool(trained)):
        outputs = tree_leaves(function(*inputs))
    gradients = ()
    if trained:
        ends = [output for output in outputs if output.requires_grad]
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(end.shape, generator=generator).bfloat16().to(end) for end in ends]
        gradients = torch.autograd.grad(ends, trained, seeds)
    return outputs, [x for x in inputs if isinstance(x, torch.Tensor)], gradients


def _spanning_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def _aliases(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    return [addresses.index(address) for address in addresses]


def assert_same_function(compiled, function, *inputs):
    actual = _results(compiled, tree_map(_copy, inputs))
    eager = _results(function, tree_map(_aligned_copy, inputs))
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        exact = _results(function, tree_map(in_float64, tree_map(_copy, inputs)))
    for results in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        assert_within_promise(*results)
    for output, eager_output in zip(actual[0], eager[0]):
        assert not output.numel() or _spanning_strides(output) == _spanning_strides(eager_output)
    assert _aliases(actual[0]) == _aliases(eager[0])


def check(function, *inputs, fused=None, declined=None, gone=(), inductor=False, **compile_kwargs):
    """`fused` is the exact counts, `declined` is part of a reason, and `gone` names operators."""
    torch._dynamo.reset()
    backend = Compiled(inductor)
    compile_kwargs.setdefault("fullgraph", True)
    assert_same_function(
        torch.compile(function, backend=backend, **compile_kwargs), function, *inputs
    )
    if fused is not None:
        assert backend.report.fused == Counter(fused), backend.reasons
    if declined is not None:
        assert declined in backend.reasons
    assert not [name for name in gone if backend.calls[name]], backend.reasons
    return backend


def preloading(compiled, *inputs):
    """For each of our matmuls in Inductor's code, whether it loads its weights early."""
    _, (code,) = run_and_get_code(compiled, *inputs)
    calls = [line for line in code.splitlines() if not line.strip().startswith("#")]
    return [flag == "true" for flag in re.findall(r"'preload_weights',(\w+)", "\n".join(calls))]


def wide(x):
    """`x.float()`, except in the float64 reference."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
