"""States that lie in a pool, with a row for each text."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ntcompile.ops.parts import Part, T


@dataclass(frozen=True)
class Rows(Part[T]):
    """`pool[write] = step(pool[read])`. With no `write`, each state goes back where it was.

    With no `read` either, the pool is the batch. No row of the pool may be written twice.
    """

    read: T | None = None
    write: T | None = None

    def gather(self: Rows[Tensor], pool: Tensor) -> Tensor:
        return pool.clone() if self.read is None else pool[self.read]

    def scatter(self: Rows[Tensor], pool: Tensor, states: Tensor) -> None:
        rows = self.read if self.write is None else self.write
        pool[... if rows is None else rows] = states.to(pool.dtype)
