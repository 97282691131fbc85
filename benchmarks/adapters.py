"""A batch that mixes LoRA adapters, and a switch of adapter, beside the base model."""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
from shapes import MEDIUM, config_of

import ntcompile
from ntcompile.errors import FallbackWarning
from ntcompile.tools.models import random_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, RANK, REPEATS = 8, 16, 7
# Without a GPU, a run only shows that the script works.
TINY = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "head_dim": 8}


def add_adapters(model: Any, count: int, dtype: torch.dtype) -> Any:
    """Each changes its layers' results by about a third."""
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    config.task_type = "CAUSAL_LM"
    for index in range(len(getattr(model, "peft_config", ())), count):
        if index:
            model.add_adapter(f"task{index}", copy.copy(config))
        else:
            model = peft.get_peft_model(model, copy.copy(config), "task0")
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(dtype)
            if "lora_B" in name:
                weight.data.normal_(std=0.05)
    return model.eval()


def milliseconds(call: Callable[[], Any]) -> float:
    """The median, after the calls that compile and record."""
    times = []
    for _ in range(3 + REPEATS if DEVICE == "cuda" else 1):
        start = time.perf_counter()
        call().cpu()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[-REPEATS:])


@torch.no_grad()
def regret(model: Any, text: torch.Tensor, new: int, **arguments: Any) -> float:
    """By PEFT's logits, how far the chosen tokens lie below the best, in standard deviations."""
    logits = model(text[:, :-1], logits_to_keep=new, **arguments).logits.float()
    chosen = logits.gather(2, text[:, -new:, None])[..., 0]
    return float(((logits.amax(2) - chosen) / logits.std(2)).mean())


def print_kernels(call: Callable[[], Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call().cpu()
    for event in sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:12]:
        print(f"    {event.device_time_total / 1e3:8.2f} ms {event.count:6} x {event.key[:70]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="fewer than the model's")
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt, and new ones")
    parser.add_argument("--idle", type=int, default=42, help="further adapters, for the switch")
    parser.add_argument("--no-switch", action="store_true", help="measure only the mixed batch")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of adapters")
    parser.add_argument("--profile", action="store_true", help="list the longest kernels")
    options = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)

    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    config = config_of(MEDIUM, **changes, **({} if DEVICE == "cuda" else TINY))
    model = random_model(config, DEVICE, torch.bfloat16, "sdpa")
    ids = torch.randint(config.vocab_size, (ROWS, options.tokens), device=DEVICE)
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    names = [f"task{index}" for index in range(ROWS)]

    def generate(new: int = options.tokens, **arguments: Any) -> torch.Tensor:
        return ntcompile.generate(model, ids, max_new_tokens=new, **settings, **arguments)

    def measure(label: str, base: float | None, call: Callable[..., Any]) -> float:
        whole, first = milliseconds(call), milliseconds(lambda: call(1))
        share = "" if base is None else f", {whole / base - 1:+.1%}"
        print(f"{label}: {whole:.1f} ms{share}; {first:.1f} ms to the first token", flush=True)
        if options.profile:
            print_kernels(call)
        return whole

    def is_right(text: torch.Tensor, own: list[str]) -> bool:
        right, wrong = (
            regret(model, text, options.tokens, adapter_names=each)
            for each in (own, [*names[1:], "__base__"])
        )
        print(f"    regret {right:.4f}, and {wrong:.4f} under other adapters", flush=True)
        return right < wrong / 10

    base, checks = measure("base model", None, generate), []
    for dtype in options.dtypes:
        model = add_adapters(model, ROWS, getattr(torch, dtype))
        measure(f"{ROWS} adapters in {dtype}", base, lambda *a: generate(*a, adapter_names=names))
        checks.append(is_right(generate(adapter_names=names), names))
    if options.no_switch:
        return int(not all(checks))

    measure("one adapter", base, generate)
    checks.append(is_right(generate(), names[:1] * ROWS))
    model = add_adapters(model, ROWS + options.idle, getattr(torch, dtype))
    measure(f"one adapter of {len(model.peft_config)}", base, generate)
    setting, calls = [], []
    for name in itertools.islice(model.peft_config, 1, None):
        start = time.perf_counter()
        model.set_adapter(name)
        middle = time.perf_counter()
        generate().cpu()
        setting.append(1e3 * (middle - start))
        calls.append(1e3 * (time.perf_counter() - middle))
    print(f"the call after a switch: {statistics.median(calls):.1f} ms, at most {max(calls):.1f}")
    print(f"PEFT's own set_adapter: {statistics.median(setting):.1f} ms")
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
