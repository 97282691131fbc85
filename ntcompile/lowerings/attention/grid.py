"""The grid of the attention kernels for many queries, and the views that they take.

Every tensor is seen as `[batch, kv_heads, group, ...]`. Keys and values have a stride of zero
along `group`, so grouped heads are read where they lie.
"""

from __future__ import annotations

from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import as_pointer, broadcast, looped, tiled
from ntcompile.lowerings.attention.config import AttentionConfig
from ntcompile.lowerings.attention.dropout import dropout_constants
from ntcompile.lowerings.attention.masking import masking_operands
from ntcompile.lowerings.attention.paging import load_pages, pages_of
from ntcompile.ops.arithmetic import Tile
from ntcompile.ops.attention.attention import Attending
from ntcompile.runtime import Operands

HEADS = "batch kv_heads GROUP"
_BY_QUERY = ("maxes", "log_sums", "shifts", "deltas", "sinks", "sink_grad", "query_noise")
# They say each operand's tile too.
SHAPES = {
    **dict.fromkeys(("query", "query_grad"), f"{HEADS} queries K"),
    **dict.fromkeys(("key", "key_grad"), f"{HEADS} keys K"),
    **dict.fromkeys(("value", "value_grad"), f"{HEADS} keys V"),
    **dict.fromkeys(("output", "output_grad", "gate"), f"{HEADS} queries V"),
    **dict.fromkeys(_BY_QUERY, f"{HEADS} queries"),
    "key_noise": f"{HEADS} keys",
    "mask": f"{HEADS} queries keys",
    "block_mask": "batch lines _ entries",
}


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


def arrangement(config: AttentionConfig, tensors: Operands, by_keys: bool = False) -> Operands:
    """A program for each tile of queries, which loops over the keys. Or the reverse."""
    sizes = {"queries": config.block_m, "keys": config.block_n}
    sizes |= {"K": config.key_size, "V": config.value_size}
    owned, swept = ("keys", "queries") if by_keys else ("queries", "keys")
    arranged: Operands = {}
    for name, tensor in tensors.items():
        if not SHAPES.get(name, "").startswith(HEADS):
            continue
        dims = [owned, swept] if name == "mask" else SHAPES[name].split()[3:]
        tiles = tiled(tensor, *(sizes[dim] for dim in dims))
        if len(dims) == 2:
            tiles = (looped(tiles, 4) if name == "mask" else tiles).squeeze(4)
        if dims[0] == swept:  # The first operand is owned, and has set the grid.
            tiles = broadcast(looped(tiles, 3), next(iter(arranged.values())).shape)
        arranged[name] = tiles

    # Under a causal mask the tiles differ in cost. The long ones of all heads start first.
    for name, tiles in arranged.items():
        arranged[name] = (tiles if by_keys else tiles[..., ::-1]).permute((3, 0, 1, 2))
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
    if descriptor is not None:
        return descriptor.load([block * step, 0])
    return load_pages(swept, block, pool, pages_of(swept, block, pool, page_table))
