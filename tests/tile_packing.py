"""PyTorch's 4-bit operators for a CPU, where it has none, in the layout of its CUDA kernels."""

import itertools

import torch


def _places(n, k, inner_tiles):
    """The row and the column of each nibble, the lowest first."""
    shape = (n // 8, k // (16 * inner_tiles), 32, inner_tiles // 2, 8)
    places = []
    for tile_n, tile_k, lane, word, nibble in itertools.product(*map(range, shape)):
        first = 16 * (tile_k * inner_tiles + 2 * word) + lane % 4 * 2
        places.append((8 * tile_n + lane // 4, first + (0, 8, 16, 24, 1, 9, 17, 25)[nibble]))
    return torch.tensor(places).view(*shape, 2).unbind(-1)


def _pack(pairs, inner_tiles):
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).long()
    return (codes[_places(*codes.shape, inner_tiles)] << torch.arange(0, 32, 4)).sum(-1).int()


def _multiply(x, words, group, pairs):
    codes = x.new_empty((8 * len(words), x.shape[1]))
    nibbles = words[..., None] >> torch.arange(0, 32, 4) & 15
    codes[_places(*codes.shape, 2 * words.shape[3])] = nibbles.to(x.dtype)
    scale, offset = pairs.repeat_interleave(group, 0).unbind(2)
    return x @ torch.addcmul(offset, codes.T - 8, scale)


def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_convert_weight_to_int4pack", _pack, "CPU")
    library.impl("_weight_int4pack_mm", _multiply, "CPU")
    return library
