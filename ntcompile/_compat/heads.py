"""What the drafting heads need of torch and transformers that is private."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import _get_resolved_checkpoint_files


def checkpoint_files(source: str, hub: dict[str, Any], config: Any, **options: Any) -> list[str]:
    """Those that transformers would load, given its `variant` and `use_safetensors`."""
    files, _ = _get_resolved_checkpoint_files(
        source,
        gguf_file=None,
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=hub,
        **options,
    )
    return files


def choose_traceable_layers(config: Any) -> None:
    """Attention that takes a mask of bools, and experts that read nothing on the host."""
    config._attn_implementation = "sdpa"
    config._experts_implementation = "grouped_mm"


class Holder(nn.Module):
    """It holds a module that follows `.to()`, and puts `tensors()` in the state dict.

    The module is not its child, so PEFT, optimisers and DDP do not find it.
    """

    held: Any = None

    def hold(self, module: nn.Module) -> None:
        vars(self)["held"] = module

    def tensors(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if recurse and self.held is not None:
            self.held._apply(fn)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + name, tensor) for name, tensor in self.tensors().items())

    @torch.no_grad()
    def _load_from_state_dict(self, state_dict: Any, prefix: str, *reports: Any) -> None:
        """Nothing counts as missing, so that the weights of a model without it still load."""
        *_, errors = reports
        for name, own in self.tensors().items():
            if (new := state_dict.get(prefix + name)) is None:
                continue
            if new.shape == own.shape:
                own.copy_(new)
            else:
                errors.append(f"{prefix}{name} has the shape {new.shape}, not {own.shape}")
