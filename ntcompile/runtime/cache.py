"""The cache folder, and the fingerprint that keeps stale entries out of every cache."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import uuid
from pathlib import Path

import torch

from ntcompile._compat.torch import cache_dir


@functools.cache
def fingerprint() -> str:
    """A hash of our source and of the libraries that turn it into kernels."""
    import triton

    versions = (torch.__version__, triton.__version__, importlib.metadata.version("ninetoothed"))
    digest = hashlib.sha256(repr(versions).encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def cache_path(kind: str, key: str, suffix: str) -> Path:
    """Where an entry lives: beside Inductor's caches, so one setting moves or clears them all."""
    return Path(cache_dir(), "ntcompile", kind, hashlib.sha256(key.encode()).hexdigest() + suffix)


def write_atomically(path: Path, text: str) -> None:
    """Write a file that other processes see whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)
