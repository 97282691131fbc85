"""Tell Inductor to call our ops as external kernels."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from ntcompile import lowerings  # noqa: F401  (It registers the implementations.)
from ntcompile.ops import OPS
from ntcompile.runtime import IMPLEMENTATIONS


def _direct_name(overload: Any) -> str:
    return f"ntcompile_{OPS[overload].name}"


class _Call(ir.FallbackKernel):
    """Inductor prints an external kernel with all that it reads, whenever it meets a new operator.

    A model that is external kernels from end to end would take time exponential in its depth.
    """

    def __str__(self) -> str:
        return f"{self.op_overload}({', '.join(operand.get_name() for operand in self.inputs)})"  # type: ignore[union-attr]

    __repr__ = __str__

    def codegen(self, wrapper: Any) -> None:
        if not V.graph.cpp_wrapper:
            self.python_kernel_name = f"extern_kernels.{_direct_name(self.op_overload)}"
        # The C++ wrapper mistakes a list of one tensor for a tensor, and skips a None.
        outputs: Any = self.outputs
        padded = V.graph.cpp_wrapper and len(outputs) == 1 and outputs[0].indices
        with mock.patch.object(self, "outputs", [*outputs, None] if padded else outputs):
            super().codegen(wrapper)


def _lower(overload: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(ir.IRNode, ir.TensorBox.create, _Call.create(overload, *args, **kwargs))


for _overload, _op in OPS.items():
    setattr(extern_kernels, _direct_name(_overload), IMPLEMENTATIONS[_op].direct)
    lowering.make_fallback(_overload)
    lowering.lowerings[_overload] = functools.partial(_lower, _overload)
