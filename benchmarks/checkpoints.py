"""Quantised checkpoints through `ntcompile.from_pretrained`, beside vLLM on the same folder.

The checkpoints have random codes, and scales that give the weights their usual size.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from selection import run
from shapes import GPT_OSS, LARGE, Model, config_of
from torch import Tensor

import ntcompile
from ntcompile.ops.gemm.codebooks import BITSANDBYTES_VALUES
from ntcompile.tools.bench.jobs import Job
from ntcompile.tools.bench.serving import ServingCase
from ntcompile.tools.models import random_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, GROUP, FP8 = 0.02, 128, torch.float8_e4m3fn

Tensors = dict[str, Tensor]


def octets(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def words(*shape: int) -> Tensor:
    """Nibbles from 1 to 15. About a zero of 8, a mean other than zero would swamp the logits."""
    low, high = torch.randint(1, 16, (2, *shape[:-1], 4 * shape[-1]), dtype=torch.uint8)
    return (low | high << 4).view(torch.int32)


def scales(size: float, dtype: torch.dtype, *shape: int) -> Tensor:
    """For codes of about that size."""
    return ((torch.rand(shape) + 0.5) * SIZE / size).to(dtype)


def awq(n: int, k: int) -> Tensors:
    by_group = {"qzeros": words(k // GROUP, n // 8), "scales": scales(6, torch.half, k // GROUP, n)}
    return {"qweight": words(k, n // 8), **by_group}


def gptq(n: int, k: int) -> Tensors:
    return {
        "qweight": words(k // 8, n),
        "qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
        "scales": scales(4.3, torch.half, k // GROUP, n),
        "g_idx": torch.arange(k, dtype=torch.int32) // GROUP,
    }


def ordered_gptq(n: int, k: int) -> Tensors:
    """Layers with the same input have the same order."""
    order = torch.randperm(k, generator=torch.Generator(DEVICE).manual_seed(k))
    return gptq(n, k) | {"g_idx": (order // GROUP).int()}


def int4(n: int, k: int) -> Tensors:
    packed = {"weight_packed": words(n, k // 8), "weight_shape": torch.tensor([n, k])}
    return packed | {"weight_scale": scales(4.3, torch.bfloat16, n, k // GROUP)}


def nvfp4(n: int, k: int) -> Tensors:
    return {
        "weight_packed": octets(n, k // 2),
        "weight_scale": scales(SIZE / 100, FP8, n, k // 16),
        "weight_global_scale": torch.tensor([300 / SIZE]),
    }


def nf4(n: int, k: int) -> Tensors:
    """With nested scales."""
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [n, k]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 2 * SIZE}
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    # Without the code of 0.72, the values have a mean of about zero.
    codes = torch.tensor([*range(14), 6, 15], dtype=torch.uint8)[
        octets(2, n * k // 2, 1).int() & 15
    ]
    return {
        "weight": codes[0] << 4 | codes[1],
        "weight.absmax": octets(n * k // 64),
        "weight.quant_map": torch.tensor(BITSANDBYTES_VALUES["nf4"]),
        "weight.nested_absmax": scales(2, torch.float32, math.ceil(n * k / 64 / 256)),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": text,
    }


def block_fp8(n: int, k: int) -> Tensors:
    by_block = scales(64, torch.float32, math.ceil(n / GROUP), math.ceil(k / GROUP))
    return {
        "weight": (torch.randn(n, k) * 64).clamp(-448, 448).to(FP8),
        "weight_scale_inv": by_block,
    }


def mxfp4(experts: int, k: int, n: int) -> Tensors:
    exponents = torch.randint(119, 121, (experts, n, k // 32), dtype=torch.uint8)
    return {"weight_blocks": octets(experts, n, k // 32, 16), "weight_scales": exponents}


def compressed_tensors(layout: str, **weights: Any) -> dict[str, Any]:
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True, **weights}}
    settings = {"format": layout, "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}, **settings}


class Format(NamedTuple):
    tensors: Callable[..., Tensors]
    settings: dict[str, Any]
    # The weights that are quantised.
    pattern: str = r"_proj\.weight$"


_INT4 = {"bits": 4, "group_size": GROUP}
_GPTQ = {"quant_method": "gptq", **_INT4, "sym": True}
FORMATS = {
    "AWQ": Format(awq, {"quant_method": "awq", **_INT4, "version": "gemm", "zero_point": True}),
    "GPTQ": Format(gptq, _GPTQ | {"desc_act": False}),
    "GPTQ in activation order": Format(ordered_gptq, _GPTQ | {"desc_act": True}),
    "compressed-tensors int4": Format(
        int4, compressed_tensors("pack-quantized", type="int", strategy="group", group_size=GROUP)
    ),
    "NVFP4": Format(
        nvfp4,
        compressed_tensors(
            "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
        ),
    ),
    "NF4": Format(
        nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    ),
    "block FP8": Format(
        block_fp8,
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [GROUP, GROUP],
        },
    ),
    "MXFP4": Format(mxfp4, {"quant_method": "mxfp4"}, r"experts\.\w+_proj$"),
}


def stored(format: Format, name: str, planned: Tensor) -> Tensors:
    if not re.search(format.pattern, name):
        values = torch.ones(planned.shape) if "norm" in name else torch.randn(planned.shape) * SIZE
        return {name: values.to(planned.dtype)}
    tensors = format.tensors(*planned.shape)
    if name.endswith(".weight"):
        return {name.removesuffix("weight") + role: tensor for role, tensor in tensors.items()}
    return {name + role.removeprefix("weight"): tensor for role, tensor in tensors.items()}


def write(folder: Path, config: Any, format: Format) -> None:
    """A shard for each weight, so that little is held at once."""
    model, files = random_model(config, "meta", torch.bfloat16, "eager"), {}
    for index, (name, planned) in enumerate(model.named_parameters()):
        with torch.device(DEVICE):
            tensors = stored(format, name, planned)
        save_file(tensors, folder / (file := f"model-{index}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    listing = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    config.update({"architectures": [type(model).__name__], "quantization_config": format.settings})
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A builder. The folder lasts as long as the model."""

    name: str
    quantized: str
    attention: str = "sdpa"
    # Other sizes than the model's own.
    changes: tuple[tuple[str, Any], ...] = ()

    def __call__(self) -> Any:
        folder = Path(tempfile.mkdtemp())
        try:
            write(folder, config_of(self.name, **dict(self.changes)), FORMATS[self.quantized])
            model = ntcompile.from_pretrained(
                folder, device_map=DEVICE, attn_implementation=self.attention
            )
        except BaseException:
            shutil.rmtree(folder)
            raise
        weakref.finalize(model, shutil.rmtree, folder)
        return model


ONE = Job.uniform(1, 128, 128)
_LARGER = [Job.uniform(16, 128, 128), Job.uniform(64, 128, 128), Job.uniform(1, 2048, 128)]
# The jobs of each model, and whether vLLM runs them too.
JOBS: dict[Any, tuple[list[Job], bool]] = {
    Model(LARGE, quantized="int4-tiled"): ([ONE], False),
    Checkpoint(LARGE, "AWQ"): ([ONE], True),
    Checkpoint(LARGE, "GPTQ"): ([ONE, *_LARGER], True),
    Checkpoint(LARGE, "GPTQ in activation order"): ([ONE], True),
    Checkpoint(LARGE, "compressed-tensors int4"): ([ONE], True),
    Checkpoint(LARGE, "NF4"): ([ONE], False),
    Checkpoint(LARGE, "NVFP4"): ([ONE], False),
    Model(LARGE, quantized="fp8"): ([ONE], False),
    Checkpoint(LARGE, "block FP8"): ([ONE], False),
    Checkpoint(GPT_OSS, "MXFP4", "eager"): ([ONE], False),
}


def cases() -> Iterator[ServingCase]:
    for model, (jobs, has_peer) in JOBS.items():
        for job in jobs:
            yield ServingCase(f"{model.name}, {model.quantized}, {job.name}", model, job, has_peer)


if __name__ == "__main__":
    sys.exit(run(__doc__, list(cases())))
