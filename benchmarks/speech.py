"""100 tokens for 30 s of audio in whisper-small's shape, beside transformers' own loop."""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import ntcompile

_TOKENS = 100
_SETTINGS = {
    "max_new_tokens": _TOKENS,
    "min_new_tokens": _TOKENS,
    "force_unique_generate_call": True,
}


def whisper_small(layers: int, device: str) -> Any:
    sizes: dict[str, Any] = {"d_model": 768, "suppress_tokens": list(range(1, 89))}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": 12, f"{side}_ffn_dim": 3072}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    return model.to(device, torch.bfloat16).eval()


def contenders(model: Any, features: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """With a static cache, transformers compiles its decode step and replays it as a CUDA graph."""
    compiled = functools.partial(copy.deepcopy(model).generate, cache_implementation="static")
    loops = {
        "ntcompile": functools.partial(ntcompile.generate, model),
        "transformers": model.generate,
        "transformers, compiled": compiled,
    }
    return {name: functools.partial(loop, features, **_SETTINGS) for name, loop in loops.items()}


@torch.no_grad()
def error_of(model: Any, features: torch.Tensor, text: torch.Tensor) -> float:
    """How far a token falls short of the best in float32, as a share of what rounding allows."""
    plain, exact = (
        m(features.to(m.dtype), decoder_input_ids=text[:, :-1]).logits[0, -_TOKENS:]
        for m in (model, copy.deepcopy(model).float())
    )
    bound = 2 * (plain - exact).abs().max() + torch.finfo(plain.dtype).eps * exact.abs().max()
    config = model.generation_config
    banned = [*config.suppress_tokens, config.eos_token_id]
    exact[:, banned] = exact[0, config.begin_suppress_tokens] = -torch.inf
    chosen = exact.gather(1, text[0, -_TOKENS:, None])[:, 0]
    return float((exact.amax(-1) - chosen).max() / (2 * bound))


def measure(model: Any, features: torch.Tensor, loops: dict[str, Callable[[], Any]]) -> None:
    times: dict[str, list[float]] = {name: [] for name in loops}
    for name, loop in loops.items():
        if not (error := error_of(model, features, loop())) <= 1:
            raise SystemExit(f"{name}: the error is {error:.2f} times what is allowed")
    for _ in range(5):
        for name, loop in loops.items():
            start = time.perf_counter()
            loop().tolist()
            times[name].append(1000 * (time.perf_counter() - start))
    for name, taken in times.items():
        print(f"{name}: {statistics.median(taken):.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    whisper = whisper_small(parser.parse_args().layers, "cuda")
    audio = torch.randn(1, 80, 3000, device="cuda", dtype=torch.bfloat16)
    measure(whisper, audio, contenders(whisper, audio))
