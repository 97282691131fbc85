"""A compiled graph as bytes, with AOTAutograd's wrappers and Inductor's code and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundle
from torch._functorch import config as functorch_config
from torch._inductor import config


def bundling() -> contextlib.AbstractContextManager[Any]:
    """What is compiled in here can be serialised, if AOTAutograd would cache it."""
    return functorch_config.patch(bundled_autograd_cache=True)


def can_serialise(compiled: Any) -> bool:
    return getattr(compiled, "serialize", None) is not None


def serialise(compiled: Any) -> bytes:
    return Bundle.serialize_compile_artifacts(Bundle(compiled))


def deserialise(data: bytes) -> Callable[..., Any]:
    with config.patch({"triton.cudagraphs": False}):
        return Bundle.deserialize_compile_artifacts(data)


def compiler_settings() -> list[Any]:
    """Inductor's own account leaves out its custom passes, and whether it caches."""
    names = vars(config)["_config"]
    passes = [getattr(config, name) for name in names if "custom" in name and name.endswith("pass")]
    accounts = (each.save_config_portable() for each in (config, functorch_config, dynamo_config))
    return [config.fx_graph_cache, *passes, *accounts]


def bypasses_backends() -> bool:
    """Whether `torch.compiler.set_stance` rules out what was compiled."""
    return eval_frame._stance.stance == "force_eager" or eval_frame._stance.backend is not None


def hardware(device: torch.device) -> str:
    """All that Inductor's code and ours assume of it."""
    if device.type != "cuda":
        return torch.backends.cpu.get_cpu_capability()
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
