"""What a kernel asks of any weight, and the weights that are stored in floating point."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
import torch
from torch import Tensor

from ntcompile.ops.arithmetic import Tile, cast_to
from ntcompile.ops.parts import Part, T

LOAD_BYTES = 16


class Weight(Part[T]):
    """A way to store an (N, K) matrix, or a stack of them. The first operand is the largest.

    A row of an operand serves one row of the matrix, a block of them, or all.
    """

    is_quantised = False
    # Once bound, whether `row_sums` needs no second pass, so that any kernel can use it.
    always_scales_sums = False

    @property
    def shape(self: Any) -> tuple[int, ...]:
        return tuple(self.operands[0].shape)

    @property
    def row_block(self) -> int:
        """The matrix can be cut between blocks of this many rows."""
        return 1

    @property
    def min_block_k(self) -> int:
        return 16

    @property
    def columns_per_load(self: Any) -> int:
        """The columns in what one thread loads at once, along a row."""
        return LOAD_BYTES // self.operands[0].itemsize

    @property
    def is_transposed(self: Any) -> bool:
        """Whether it is stored as (K, N), so that a load runs along N."""
        rows, columns = self.operands[0].stride()[len(self.shape) - 2 :][:2]
        return rows < columns

    def scales_sums(self, on_tensor_cores: bool) -> bool:
        """Whether it has the methods of `Quantised` that scale sums, for one row or for several."""
        return False

    def reference(self) -> Tensor:
        raise NotImplementedError

    def of_stack(self, index: int) -> Weight[Tensor]:
        """One matrix of a stack. An operand may have one entry for them all."""
        return self.map(lambda stack: stack[index % len(stack)])

    def bound(self, bind: Callable[..., Any], config: Any) -> Weight[Any]:
        """This part as a kernel reads it. `bind` turns a view of an operand into its name."""
        return self.map(bind)

    def load(self, step: Any) -> Any:
        """Kernel: one step's tile as it is stored. This may run while earlier kernels do."""
        raise NotImplementedError

    def load_ahead(self, step: Any) -> Any:
        """Kernel: the pieces of that tile which are too narrow for Triton to pipeline."""
        return 0

    def load_rest(self, step: Any, ahead: Any) -> Any:
        """Kernel: `load`, given those pieces."""
        return self.load(step)

    def decode(self, tile: Any, step: Any, config: Any) -> Any:
        """Kernel: the values of a tile from `load`. Its last dimension runs along K."""
        raise NotImplementedError

    def for_dot(self, tile: Any, step: Any, config: Any) -> Any:
        """Kernel: the same as an operand of the tensor cores."""
        return cast_to(self.decode(tile, step, config), config.dot_dtype)

    def in_stored_order(self, values: Any, config: Any) -> Any:
        """Kernel: a tile like the decoded one, with the columns of each load side by side."""
        return values


@dataclass(frozen=True)
class Dense(Weight[Any]):
    """Any strides: a weight that is stored as (K, N) is given transposed."""

    matrix: Any

    def reference(self) -> Tensor:
        return self.matrix

    def load(self, step: Tile) -> Tile:
        return self.matrix[step]

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        return tile


@dataclass(frozen=True)
class Rounded(Dense):
    """A weight that the graph rounds to 16 bits, as autocast does."""

    to_bfloat16: bool

    def reference(self) -> Tensor:
        return self.matrix.to(torch.bfloat16 if self.to_bfloat16 else torch.float16)

    def decode(self, tile: Tile, step: Tile, config: Any) -> Tile:
        return ntl.cast(
            ntl.cast(tile, ntl.float32), ntl.bfloat16 if self.to_bfloat16 else ntl.float16
        )
