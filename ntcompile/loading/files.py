"""Read a checkpoint's tensors one at a time, and check each against what is expected."""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_WEIGHT = "weight"
_BYTES = ("U8", "I8", "F8_E4M3", "F8_E5M2")


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded whole."""


def require_scheme(condition: object, scheme: str) -> None:
    if not condition:
        raise CheckpointError(f"ntcompile does not support {scheme}")


@contextlib.contextmanager
def _opened(file: str | Path) -> Iterator[Any]:
    """A handle of safetensors, or a dict."""
    handle: Any
    try:
        if str(file).endswith(".safetensors"):
            # The pages of a mapped file would stay in memory beside their repacked copy.
            handle = safe_open(file, "pt", backend="pread")
        else:
            handle = contextlib.nullcontext(torch.load(file, "cpu", weights_only=True, mmap=True))
    except (SafetensorError, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"{file} is truncated or damaged: {error}") from None
    with handle as opened:
        yield opened


def require_whole_files(folder: Path) -> None:
    for file in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin")):
        with _opened(file):
            pass


class Files(contextlib.ExitStack):
    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        handles = [self.enter_context(_opened(path)) for path in paths]
        self.handles = {key: handle for handle in handles for key in handle.keys()}  # noqa: SIM118

    def read(self, key: str) -> Tensor:
        handle = self.handles[key]
        return handle[key].clone() if isinstance(handle, dict) else handle.get_tensor(key)

    def holds_bytes(self, key: str) -> bool:
        handle = self.handles[key]
        if isinstance(handle, dict):
            return handle[key].itemsize == 1
        return handle.get_slice(key).get_dtype() in _BYTES

    def size_of(self, key: str) -> int:
        """In bytes."""
        handle = self.handles[key]
        if isinstance(handle, dict):
            return handle[key].nbytes
        stored = handle.get_slice(key)
        bits = int(stored.get_dtype().partition("_")[0].lstrip("BFIU"))
        return math.prod(stored.get_shape()) * bits // 8


def key_of(name: str, role: str) -> str:
    """The key of one of the tensors that stand for the weight `name`.

    A role is the tensor's name within a `Linear`. A stack of experts is not called `weight`.
    """
    if role.startswith(_WEIGHT):
        return name + role.removeprefix(_WEIGHT)
    return name.removesuffix(_WEIGHT) + role if name.endswith(_WEIGHT) else f"{name}_{role}"


def name_of(key: str, role: str) -> str | None:
    """The weight for which `key` may have this role."""
    if role.startswith(_WEIGHT):
        name = key.removesuffix(role.removeprefix(_WEIGHT))
    else:
        name = key.removesuffix(role) + _WEIGHT
    return name if name != key and key_of(name, role) == key else None


@dataclass(frozen=True)
class Stored:
    """The tensors that stand for one weight of shape (N, K), or for a stack of them."""

    files: Files
    name: str
    # The names of its module, in the checkpoint and in the model.
    modules: tuple[str, ...]
    shape: tuple[int, ...]
    # Whether the model keeps it as (K, N).
    is_transposed: bool
    is_embedding: bool
    device: torch.device

    def has(self, role: str) -> bool:
        return key_of(self.name, role) in self.files.handles

    def require(self, condition: object, role: str, fault: str) -> None:
        if not condition:
            raise CheckpointError(f"the checkpoint's {key_of(self.name, role)} {fault}")

    def get(
        self, role: str, shape: Sequence[int] | None, dtypes: Collection[torch.dtype]
    ) -> Tensor:
        """Dimensions of size one may be missing from the stored shape, or be added to it."""
        self.require(self.has(role), role, "is missing")
        tensor = self.files.read(key_of(self.name, role))
        names = " or ".join(map(str, dtypes))
        self.require(tensor.dtype in dtypes, role, f"is {tensor.dtype}, and should be {names}")
        if shape is not None:
            tensor = self.shaped(role, tensor, shape)
        return tensor.to(self.device)

    def shaped(self, role: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        fits = [size for size in shape if size != 1] == list(tensor.squeeze().shape)
        self.require(fits, role, f"has the shape {list(tensor.shape)}, not {list(shape)}")
        return tensor.reshape(shape)
