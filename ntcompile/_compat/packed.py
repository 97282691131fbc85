"""What a packed weight needs of modules and tensors, which has no public name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_FP8 = torch.float8_e4m3fn
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class KeepsDtypes(nn.Module):
    """`to` moves its tensors, and casts none."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            result = fn(bits := tensor.view(_INTEGERS[tensor.itemsize]))
            return tensor if result is bits else result.view(tensor.dtype)

        return super()._apply(moved, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """Plain `pickle` cannot load a tensor of fp8."""
        stored = {
            name: (tensor.view(torch.uint8) if tensor.dtype == _FP8 else tensor, tensor.dtype)
            for name, tensor in self.named_buffers()
        }
        return super().__getstate__() | {"_buffers": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers = {name: bits.view(dtype) for name, (bits, dtype) in state["_buffers"].items()}
        super().__setstate__(state | {"_buffers": buffers})


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot be changed, so an adapter cannot be merged into it; "
        "use the adapter unmerged"
    )


class ReadOnly(Tensor):
    """A tensor that `read` computes for each use. A write, which would be lost, raises."""

    read: Callable[[], Tensor]
    # PEFT takes it for a parameter, and transformers does not initialise it.
    _is_param = _is_hf_initialized = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(lambda self: self, _refuse)  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, read: Callable[[], Tensor], shape: Any, like: Tensor) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        tensor.read = read  # type: ignore[attr-defined]
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args)) | (kwargs or {})
        written = [given.get(a.name) for a in func._schema.arguments if a.is_write]
        if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
            _refuse()
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls(lambda: view, view.shape, view), result)
