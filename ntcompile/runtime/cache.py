"""The cache folder, and what keeps stale, damaged and foreign entries from being loaded."""

from __future__ import annotations

import functools
import grp
import hashlib
import importlib.metadata
import logging
import os
import pickle
import pwd
import stat
import sys
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch

from ntcompile._compat.torch import cache_dir
from ntcompile.errors import FallbackWarning

_LOG = logging.getLogger("ntcompile")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def fingerprint() -> str:
    """A hash of our source and of the libraries that turn it into kernels."""
    import triton

    versions = (torch.__version__, triton.__version__, importlib.metadata.version("ninetoothed"))
    digest = hashlib.sha256(repr((versions, sys.version)).encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def cache_path(kind: str, key: Any, suffix: str = "") -> Path:
    """Where an entry lives: beside Inductor's caches, so one setting moves or clears them all."""
    name = hashlib.sha256(repr((fingerprint(), key)).encode()).hexdigest()
    return Path(cache_dir(), "ntcompile", kind, name + suffix)


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file that other processes see whole or not at all."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(0o755, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o644)
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def store(path: Path, value: Any) -> None:
    """A full or read-only disk only costs the next process its time."""
    data = pickle.dumps(value)
    try:
        write_atomically(path, _checksum(path, data) + data)
    except OSError as error:
        _LOG.info("ntcompile could not save %s: %s", path, error)


def load(path: Path) -> Any:
    """None if the entry is missing or damaged, or if another user could have written it."""
    try:
        if torch.compiler.config.force_disable_caches or not _is_private(path):
            return None
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return pickle.loads(data) if checksum == _checksum(path, data) else None


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _is_private(path: Path) -> bool:
    """An entry is code. So only this user may write to it, and to its folders in the cache."""
    root = Path(cache_dir())
    for place in (path, *(folder for folder in path.parents if folder.is_relative_to(root))):
        if _others_can_write(place.stat()):
            message = (
                f"ntcompile loads nothing from its cache in {root}, because other users can write "
                "there. Set TORCHINDUCTOR_CACHE_DIR to a folder of your own."
            )
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return False
    return True


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group, and let it write by default."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {user.pw_name}
