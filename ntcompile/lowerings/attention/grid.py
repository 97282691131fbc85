"""The grid of the attention kernels for many queries, and the views that they take.

Every tensor is seen as `[batch, kv_heads, group, ...]`. Keys and values have a stride of zero
along `group`, so grouped heads are read where they lie.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import Arranged, as_pointer, broadcast, looped, tiled
from ntcompile.lowerings.attention.dropout import dropout_constants
from ntcompile.lowerings.attention.masking import masking_operands
from ntcompile.lowerings.attention.paging import load_pages
from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.attention.attention import Attending
from ntcompile.runtime import Operands

HEADS = "batch kv_heads GROUP"


def by_group(call: Attending[Tensor], tensor: Tensor | None) -> Any:
    """`tensor`, which has one entry for each query head or for each KV head, in groups."""
    if tensor is None:
        return None
    kv_heads = call.key.shape[1]
    grouped = tensor.unflatten(1, (kv_heads, -1))
    return grouped.expand(-1, -1, call.query.shape[1] // kv_heads, *tensor.shape[2:])


def attending_operands(call: Attending[Tensor]) -> Operands:
    batch, heads, queries, _ = call.query.shape
    keys = call.num_keys
    mask = None if call.mask is None else call.mask.expand(batch, heads, queries, keys)
    tensors = {"query": call.query, "key": call.key, "value": call.value, "mask": mask}
    if call.dropout:
        tensors |= {"query_noise": call.query_noise, "key_noise": call.key_noise}
    return {
        **{name: by_group(call, tensor) for name, tensor in tensors.items()},
        **masking_operands(call, queries, keys),
        "block_mask": per_batch(call, call.block_mask),
        "scale": call.softmax_scale(),
        "softcap": call.softcap,
        **dropout_constants(call),
    }


def per_batch(call: Attending[Tensor], block_mask: Tensor | None) -> Tensor | None:
    return None if block_mask is None else block_mask.expand(call.query.shape[0], -1, -1, -1)


def arrange(
    tensors: Operands,
    owned: Mapping[str, tuple[int, ...]],
    swept: Mapping[str, tuple[int, ...]],
    mask_tile: tuple[int, int],
    last_first: bool,
) -> Operands:
    """One program for each tile of the `owned` tensors. It loops over the `swept` ones."""

    def positions(name: str, tile: tuple[int, ...]) -> Arranged:
        tiles = tiled(tensors[name], *tile)
        return tiles.squeeze(4) if len(tile) == 2 else tiles

    arranged = {name: positions(name, tile) for name, tile in owned.items() if name in tensors}
    grid = next(iter(arranged.values())).shape
    for name, tile in swept.items():
        if name in tensors:
            arranged[name] = broadcast(looped(positions(name, tile), 3), grid)
    if "mask" in tensors:
        arranged["mask"] = looped(tiled(tensors["mask"], *mask_tile), 4).squeeze(4)

    # Under a causal mask the tiles differ in cost. The long ones of all heads start first.
    def scheduled(tiles: Arranged) -> Arranged:
        tiles = tiles[..., ::-1] if last_first else tiles
        return tiles.permute((3, 0, 1, 2))

    arranged = {name: scheduled(tiles) for name, tiles in arranged.items()}
    return arranged | {name: as_pointer(t) for name, t in tensors.items() if name not in arranged}


def head_descriptor(swept: Tile, owned: Tile, step: int, size: int) -> Tile:
    """TMA access to the head of `swept` that the program's tile of `owned` attends to."""
    head = swept.source.data_ptr() + owned.offsets(0) * swept.source.stride(0)
    head += owned.offsets(1) * swept.source.stride(1)
    shape = swept.source.shape
    return ntl.make_tensor_descriptor(
        head, [shape[3], shape[4]], [swept.source.stride(3), 1], [step, size]
    )


def load_block(
    swept: Tile,
    descriptor: Tile,
    block: Tile,
    step: int,
    pool: Tile = None,
    page_table: Tile = None,
) -> Tile:
    if page_table is not None:
        return load_pages(swept, block, pool, page_table)
    return swept[block] if descriptor is None else descriptor.load([block * step, 0])
