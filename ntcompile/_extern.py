"""Tell Inductor to call our ops as external kernels."""

from __future__ import annotations

import functools
from typing import Any

from torch._inductor import ir, lowering
from torch.utils._pytree import tree_map_only

from ._ops import OPS


class _Call(ir.FallbackKernel):
    """Inductor prints an external kernel with all that it reads, whenever it meets a new operator.

    A model that is external kernels from end to end would take time exponential in its depth.
    """

    def __str__(self) -> str:
        return f"{self.op_overload}({', '.join(operand.get_name() for operand in self.inputs)})"  # type: ignore[union-attr]

    __repr__ = __str__


def _lower(overload: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(ir.IRNode, ir.TensorBox.create, _Call.create(overload, *args, **kwargs))


for _overload in OPS:
    lowering.make_fallback(_overload)
    lowering.lowerings[_overload] = functools.partial(_lower, _overload)
