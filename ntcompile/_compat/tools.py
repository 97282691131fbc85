"""The private settings of torch and transformers that the commands need."""

from __future__ import annotations

from typing import Any

import torch._functorch.config


def compile_backward_with_forward() -> None:
    """For the rest of this process. No public option turns off the backward's lazy compile."""
    torch._functorch.config.force_non_lazy_backward_lowering = True


def compile_on_any_device(compile_config: Any) -> None:
    """`generate` ignores its `CompileConfig` on a CPU, where the interpreter runs our kernels."""
    compile_config._compile_all_devices = True


def has_experts(model: Any) -> bool:
    """Whether `set_experts_implementation` applies. transformers has no public test."""
    return model._can_set_experts_implementation()


def experts_implementation(model: Any) -> str | None:
    return model.config._experts_implementation
