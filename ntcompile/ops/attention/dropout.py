"""Which attention weights dropout keeps.

PyTorch draws a random word for each query and for each key, so seeds, checkpointing and CUDA graphs
work as they do for its own dropout. A weight's fate is a hash of its two words. Unlike a stream of
Philox, that costs the same few instructions in a tile of either orientation.
"""

from __future__ import annotations

from typing import Any

WORD_RANGE = (-(2**31), 2**31)


def threshold(rate: float) -> int:
    """The share `rate` of all words is below it."""
    return WORD_RANGE[0] + int(rate * 2**32)


def mixed(query_word: Any, key_word: Any) -> Any:
    return (query_word ^ key_word) * 0x21F0AAAD


def mixed_again(word: Any) -> Any:
    return (word ^ ((word >> 15) & 0x1FFFF)) * 0x735A2D97


def is_kept(query_word: Any, key_word: Any, least: Any) -> Any:
    """For int32 tensors, or for tiles in a kernel."""
    return mixed_again(mixed(query_word, key_word)) >= least
