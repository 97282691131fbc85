"""Round a model's layers to few bits, for `--quantize`. They are plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntcompile.errors import UsageError

_GROUP = 128
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
_TINY = 1e-6


class _Quantized(nn.Module):
    codes: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        codes, scale = self.quantize(linear.weight.detach())
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        y = self.multiply(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


class _Int8(_Quantized):
    """A scale for each output."""

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = (weight.abs().amax(1) / 127).clamp(min=_TINY)
        return (weight.float() / scale[:, None]).round().clamp(-127, 127).to(torch.int8), scale

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * self.scale


def _to_fp8(values: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = (values.abs().amax(dims, keepdim=True).float() / _FP8_MAX).clamp(min=_TINY**2)
    return (values.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8), scale


class _Fp8(_Quantized):
    """A scale for each output."""

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return _to_fp8(weight, (1,))

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, (self.codes.float() * self.scale).to(x.dtype))


class _DynamicFp8(_Quantized):
    """The activations are rounded too. Each tensor has one scale."""

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return _to_fp8(weight, (0, 1))

    def multiply(self, x: Tensor) -> Tensor:
        codes, scale = _to_fp8(x, (0, 1))
        if self.codes.dtype != _FP8:  # The model has been widened, to serve as a reference.
            return F.linear(codes.to(x.dtype), self.codes) * (scale * self.scale)
        return torch.ops.aten._scaled_mm(codes, self.codes.T, scale, self.scale, out_dtype=x.dtype)


class _Int4(_Quantized):
    """Two codes a byte. Each group has a scale, and an offset for the code 8."""

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        width = weight.shape[1]
        group = next((g for g in (_GROUP, 64, 32) if width % g == 0), None)
        if group is None:
            raise UsageError(f"int4 needs rows of a multiple of 32, and a layer's have {width}")
        groups = weight.unflatten(1, (-1, group))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        scale = ((high - low) / 15).clamp(min=_TINY)
        offset = low + 8 * scale
        codes = ((groups.float() - offset) / scale + 8).round().clamp(0, 15).flatten(1).byte()
        pairs = torch.cat([scale, offset], 2).transpose(0, 1).contiguous()
        return codes[:, ::2] << 4 | codes[:, 1::2], pairs

    def unpacked(self) -> Tensor:
        return torch.stack([self.codes >> 4, self.codes & 15], -1)

    def multiply(self, x: Tensor) -> Tensor:
        scale, offset = self.scale.transpose(0, 1).split(1, 2)
        codes = self.unpacked().reshape(*scale.shape[:2], -1).to(x.dtype)
        return F.linear(x, ((codes - 8) * scale + offset).flatten(1))


class _TiledInt4(_Int4):
    """The same in the layout of PyTorch's own kernel, which torchao uses."""

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if not weight.is_cuda or weight.dtype != torch.bfloat16:
            raise UsageError("int4-tiled needs a GPU and bfloat16")
        if weight.shape[0] % 8 or weight.shape[1] % _GROUP:
            raise UsageError(f"int4-tiled cannot pack a layer of shape {list(weight.shape)}")
        codes, pairs = super().quantize(weight)
        return torch.ops.aten._convert_weight_to_int4pack(codes, 8), pairs

    def unpacked(self) -> Tensor:
        from ntcompile.ops.gemm.integers import TilePacked

        return TilePacked(self.codes).reference()

    def multiply(self, x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16:
            return super().multiply(x)
        return torch.ops.aten._weight_int4pack_mm(x, self.codes, _GROUP, self.scale)


FORMATS = {
    "int8": _Int8,
    "fp8": _Fp8,
    "fp8-dynamic": _DynamicFp8,
    "int4": _Int4,
    "int4-tiled": _TiledInt4,
}


def quantize(model: Any, name: str) -> Any:
    """In place, each `nn.Linear` but the vocabulary's."""
    if getattr(model, "is_quantized", False):
        raise UsageError("--quantize is for a checkpoint that is not quantised already")
    head = model.get_output_embeddings()
    paths = [p for p, m in model.named_modules() if type(m) is nn.Linear and m is not head]
    if not paths:
        raise UsageError(f"{type(model).__name__} has no nn.Linear layer to quantize")
    for path in paths:
        model.set_submodule(path, FORMATS[name](model.get_submodule(path)))
    return model
