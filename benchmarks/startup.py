"""The time of a first call: with empty caches, and in a later process that finds them filled."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from shapes import LARGE, Model

import ntcompile


def _timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def _request(model: Any, batch: int, length: int, new_tokens: int) -> tuple[float, list[list[int]]]:
    ids = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
    settings = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
    settings["attention_mask"] = torch.ones_like(ids)
    seconds, text = _timed(ntcompile.generate, model, ids, **settings)
    return seconds, text.tolist()


def _generate(build: Model, start: str, count: int) -> list[list[int]]:
    torch.manual_seed(0)
    model, draw = build(), random.Random(0)
    seconds, text = _request(model, 1, 128, 128)
    print(f"{start}: the first call takes {seconds:.1f} s", flush=True)
    sizes = [(round(2 ** draw.uniform(0, 6)), round(2 ** draw.uniform(2, 9))) for _ in range(count)]
    delays = [_request(model, *size, 8)[0] - _request(model, *size, 8)[0] for size in sizes]
    if delays:
        worst = ", ".join(f"{delay:.2f}" for delay in sorted(delays, reverse=True)[:8])
        late = sum(delay > 0.1 for delay in delays)
        print(
            f"{start}: {late} of {count} sizes are over 0.1 s slower at first: {worst}", flush=True
        )
    return text


@torch.no_grad()
def _compile_a_step(build: Model, backend: str) -> None:
    model = build()
    cache = transformers.StaticCache(config=model.config, max_cache_len=2048)
    ids = torch.ones(1, 8, dtype=torch.int64, device="cuda")
    model(ids, past_key_values=cache)
    seconds, _ = _timed(torch.compile(model, backend=backend), ids[:, :1], past_key_values=cache)
    print(f"{backend}: compiling a decode step takes {seconds:.1f} s", flush=True)


def _in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=LARGE)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--quantized")
    parser.add_argument("--sizes", type=int, default=0, help="requests of other sizes to make next")
    parser.add_argument("--step", metavar="BACKEND", help="time torch.compile of a decode step")
    arguments = parser.parse_args()
    build = Model(arguments.model, layers=arguments.layers, quantized=arguments.quantized)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=f"{folder}/triton")
        if arguments.step:
            return _in_a_process(_compile_a_step, build, arguments.step)
        cold, warm = (_in_a_process(_generate, build, s, arguments.sizes) for s in ("cold", "warm"))
    if cold != warm:
        raise SystemExit("the two processes gave different tokens")


if __name__ == "__main__":
    main()
