"""What autograd does with a call of SDPA in eager, which a program can observe."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntcompile._compat.fx import FakeTensorMode, saved_for_backward
from ntcompile._compat.torch import outside_tracing
from ntcompile.fx.geometry import memory_order
from ntcompile.fx.sizes import hint


class EagerSdpa(NamedTuple):
    # The arguments, and "output", that the backward reads where they lie.
    saved: set[str]
    # The memory order of each gradient that is wanted.
    grad_orders: dict[str, list[int]]


def _stand_in(tensor: Tensor) -> Tensor:
    sizes = [hint(size) or 2 for size in tensor.shape]
    strides: Any = [hint(stride) for stride in tensor.stride()]
    like: Any = {"dtype": tensor.dtype, "device": tensor.device}
    new = (
        torch.empty(sizes, **like)
        if None in strides
        else torch.empty_strided(sizes, strides, **like)
    )
    return new.requires_grad_(tensor.requires_grad)


def observe(tensors: dict[str, Tensor], dtype: torch.dtype, **options: Any) -> EagerSdpa:
    """Both depend on the kernel that PyTorch picks, so run it on fakes of the example sizes."""
    with (
        outside_tracing(),
        FakeTensorMode(),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),  # It would read the fakes' values.
        torch.autocast(tensors["query"].device.type, dtype, dtype != tensors["query"].dtype),
    ):
        given: Any = {name: _stand_in(tensor) for name, tensor in tensors.items()}
        output = torch.nn.functional.scaled_dot_product_attention(**given, **options)
        storages = {tensor.untyped_storage() for tensor in saved_for_backward(output)}
        trained = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
        grads = torch.autograd.grad(output, list(trained.values()), torch.empty_like(output))
    exposed = given | {"output": output}
    return EagerSdpa(
        saved={name for name, tensor in exposed.items() if tensor.untyped_storage() in storages},
        grad_orders={name: memory_order(grad) for name, grad in zip(trained, grads)},
    )
