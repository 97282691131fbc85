"""Find the matmul that a tensor is, and give that matmul a longer epilogue."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import FLOATS, calls, dtype, is_tensor, shape, value
from ntcompile.fx.our_ops import call_at, producer
from ntcompile.fx.rule import require
from ntcompile.fx.search import BUDGET, first_input, readers, skip_while, walk_while
from ntcompile.fx.sizes import hint, known
from ntcompile.fx.views import is_exact, is_reshape, with_rounding
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.epilogues import Epilogue
from ntcompile.ops.gemm.gemm import FEW_16_BIT_ROWS, FEW_ROWS, MAX_EPILOGUE


def require_short(epilogue: tuple[Epilogue[Node], ...]) -> None:
    require(len(epilogue) <= MAX_EPILOGUE, f"a launch takes at most {MAX_EPILOGUE} such steps")


def matmuls_of(x: Node) -> list[Node]:
    """Some of our matmuls that multiply `x`, in any shape. There may be thousands."""
    source = skip_while(x, is_reshape)
    ends = itertools.islice(readers(source, is_reshape), BUDGET)
    matmuls = (end for end in ends if calls(end, Gemm.overload))
    return [node for node in matmuls if skip_while(call_at(node).x, is_reshape) is source]


class GemmOutput(NamedTuple):
    """`chain` leads from a tensor to the first output of `call`, through reshapes and widenings."""

    call: Gemm[Node]
    chain: list[Node]

    @classmethod
    def of(cls, tensor: Any) -> GemmOutput | None:
        if not is_tensor(tensor):
            return None
        chain = list(walk_while(tensor, is_exact))
        call = producer(chain[-1], Gemm)
        return None if call is None else cls(call, chain)

    @property
    def output(self) -> Node:
        return self.chain[-1]

    @property
    def is_alone(self) -> bool:
        return len(value(first_input(self.output))) == 1

    @property
    def has_few_rows(self) -> bool:
        rows = shape(self.output)[0]
        return known(rows <= FEW_16_BIT_ROWS) or (hint(rows) or 0) <= FEW_ROWS

    def feeds_only(self, allowed: Collection[Node]) -> bool:
        """Whether nothing but `allowed` needs it, in any shape or dtype."""
        ends = readers(self.output, lambda user: user not in allowed and is_exact(user))
        return all(end in allowed for end in ends)

    def extend(self, edit: Editor, result: Node, *epilogue: Epilogue[Node]) -> None:
        """Put the matmul with this further epilogue in the place of `result`."""
        rounded = with_rounding(result)
        result = rounded if dtype(rounded) in FLOATS else result
        projections = (self.call.projections[0].then(*epilogue),)
        require_short(projections[0].epilogue)
        call = dataclasses.replace(self.call, projections=projections, dtype=dtype(result))
        edit = edit.at(result, like=self.output)
        edit.replace(result, *edit.op(call))
