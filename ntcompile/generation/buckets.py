"""The sizes that a step is padded to. They are few, since each has its own CUDA graph."""

from __future__ import annotations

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
