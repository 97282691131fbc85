"""The sizes that a step is padded to. They are few, since each has its own CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ntcompile.lowerings.arranging import power_of_two


def _multiple(count: int, step: int) -> int:
    return -(-count // step) * step


def row_bucket(rows: int) -> int:
    return power_of_two(rows) if rows <= 16 else _multiple(rows, 16 if rows <= 256 else 32)


def token_bucket(tokens: int) -> int:
    return _multiple(tokens, 16 if tokens <= 64 else 64 if tokens <= 1024 else 128)


def key_bucket(keys: int) -> int:
    """Hidden keys cost little: attention skips their tiles."""
    return power_of_two(keys, least=256) if keys <= 4096 else _multiple(keys, 4096)


def _buckets(bucket: Callable[[int], int], counts: Iterable[int]) -> list[int]:
    return sorted(set(map(bucket, counts)))


_ROWS = _buckets(row_bucket, range(2, 513))
_USUAL = {
    "rows": _ROWS,
    "outputs": _ROWS,
    "queries": _buckets(token_bucket, range(16, 4097, 16)),
    "prompts.size()[0]": [2, 3, 16, 32],
    "prompts.size()[1]": [16, 64, 128, 256, 512, 1024, 2048],
    "keys": _buckets(key_bucket, range(256, 8193, 256)),
}


def usual_sizes(expression: str, is_padded: bool) -> list[int] | None:
    """The buckets of the field of a step's inputs that `expression` takes a size of."""
    sizes = next((sizes for name, sizes in _USUAL.items() if f"].{name}" in expression), None)
    if sizes is None or is_padded or not counts_tokens(expression):
        return sizes
    # A kernel is built for what its sizes are multiples of.
    return [size - less for size in sizes for less in (0, 1, 8)]


def counts_tokens(expression: str) -> bool:
    return "].queries" in expression
