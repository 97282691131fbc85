"""The ways in which a call's tensors may be the operands of a recurrence, going by their shapes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ntcompile.fx.sizes import hint, known

# Of each axis: batch, tokens, heads, groups of heads that share a key, key size and value size.
Sizes = Mapping[str, Any]
VECTORS, KEYS, GATES, STATE = "bthv", "btgk", "bth", "bhkv"


@dataclasses.dataclass(frozen=True)
class Signature:
    """Each tensor's dimensions, by the letters of `Sizes`."""

    dims: dict[str, str]
    transposed: bool

    def named(self, kind: str) -> list[str]:
        return [name for name, dims in self.dims.items() if sorted(dims) == sorted(kind)]

    @property
    def state(self) -> str:
        return "bhvk" if self.transposed else STATE

    def sizes(self, tensors: Mapping[str, Tensor]) -> Sizes | None:
        sizes: dict[str, Any] = {}
        for name, dims in self.dims.items():
            for letter, size in zip(dims, tensors[name].shape):
                first = sizes.setdefault(letter, size)
                if not (known(first == size) or (hint(size) and hint(first) == hint(size))):
                    return None
        has_groups = all(map(hint, sizes.values())) and hint(sizes["h"]) % hint(sizes["g"]) == 0  # type: ignore[operator]
        return sizes if has_groups else None

    def canonical(self, name: str, tensor: Any, permute: Callable[[Any, list[int]], Any]) -> Any:
        """An operand with its tokens before its heads."""
        is_swapped = self.dims[name].find("t") == 2
        return permute(tensor, [0, 2, 1, 3][: len(self.dims[name])]) if is_swapped else tensor


def signatures(tensors: Mapping[str, Tensor]) -> Iterator[Signature]:
    by_rank = {rank: [name for name, x in tensors.items() if x.ndim == rank] for rank in (1, 3, 4)}
    is_complete = sum(map(len, by_rank.values())) == len(tensors)
    if not (
        is_complete
        and len(by_rank[1]) <= 3
        and 1 <= len(by_rank[3]) <= 2 <= len(by_rank[4]) - 1 <= 3
    ):
        return
    roles = itertools.permutations(reversed(by_rank[4]), len(by_rank[4]) - 2)
    for (*state, value), swapped, transposed in itertools.product(
        roles, (False, True), (False, True)
    ):
        dims = dict.fromkeys(by_rank[4], KEYS) | dict.fromkeys(by_rank[3], GATES) | {value: VECTORS}
        if swapped:
            dims = {name: "b" + own[2] + "t" + own[3:] for name, own in dims.items()}
        dims |= dict.fromkeys(by_rank[1], "h") | dict.fromkeys(
            state, "bhvk" if transposed else STATE
        )
        if (signature := Signature(dims, transposed)).sizes(tensors):
            yield signature
