"""A digest of the weights. A cached prefix is valid for as long as that stays the same."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from ntcompile.generation.graphs import Graphs
from ntcompile.generation.inputs import Inputs
from ntcompile.ops import Checksum
from ntcompile.ops.checksum import CHUNK


def _word_size(tensor: Tensor) -> int:
    return 1 if tensor.untyped_storage().nbytes() % 4 else 4


def _words(tensor: Tensor) -> Tensor:
    dtype = torch.uint8 if _word_size(tensor) == 1 else torch.int32
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())


def digest_of(
    tensors: Iterable[Tensor], ignored: Iterable[Tensor], inputs: Inputs, graphs: Graphs
) -> bytes:
    """Of their storages. Launching a kernel for each takes the host longer than reading it takes
    the GPU, so the launches are recorded.
    """
    device, digest = inputs.tables.device, hashlib.blake2b()
    storages = {t.untyped_storage().data_ptr(): t for t in tensors if t.numel()}
    for tensor in ignored:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    for address in [address for address, t in storages.items() if t.device != device]:
        digest.update(_words(storages.pop(address)).cpu().numpy().tobytes())
    sizes = tuple(t.untyped_storage().nbytes() // _word_size(t) for t in storages.values())
    count = sum(-(-size // CHUNK) for size in sizes)
    sums = inputs.buffer("checksums", (count,), torch.int64)[:count]

    if not graphs.replay(key := (tuple(storages), sizes)):
        calls = [Checksum(words=_words(tensor)) for tensor in storages.values()]

        def launch() -> None:
            torch.cat([call.run_on(device)[0] for call in calls], out=sums)

        graphs.run(key, launch)
    digest.update(sums.cpu().numpy().tobytes())
    return digest.digest()
