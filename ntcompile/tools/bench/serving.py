"""Time whole jobs in each engine, in turns, on checked outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ntcompile.dependencies import require_module
from ntcompile.generation.cache.spec import PAGE_SIZE
from ntcompile.tools.bench.compare import Result, progress
from ntcompile.tools.bench.jobs import Job, error_of
from ntcompile.tools.bench.routing import expert_layers
from ntcompile.tools.bench.servers import Ours, Texts, Transformers, Vllm

_MAX_CACHED_TOKENS = 1 << 18
# A job takes turns until each engine has had this many seconds, within these bounds.
_SECONDS, _TURNS = 2.0, range(2, 10)


@dataclasses.dataclass(frozen=True)
class ServingCase:
    name: str
    build: Callable[[], Any]
    job: Job
    # vLLM loads the model from its `save_pretrained`, or a quantised one from its checkpoint.
    can_be_saved: bool = True
    # Gives a model's arguments for speculative decoding, which then takes turns too.
    drafting: Callable[[Any], dict[str, Any]] | None = None
    # Whether transformers' own loop takes turns too.
    has_stock_loop: bool = False


def _bytes_of(module: Any) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _weight_bytes_read(model: Any) -> float:
    """Those that one token needs: only its own experts, and no table that it only looks up."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0)
    layers: list[Any] = expert_layers(model)
    unused = sum(_bytes_of(experts) * (1 - top_k / experts.num_experts) for experts in layers)
    unused += sum(_bytes_of(m) for m in decoder.modules() if isinstance(m, torch.nn.Embedding))
    return _bytes_of(decoder) - unused + _bytes_of(model.get_output_embeddings())


@torch.no_grad()
def _cache_of(model: Any) -> Any:
    """The `CacheSpec` of what one token leaves in its cache."""
    from ntcompile._compat.transformers import cache_argument  # These import transformers.
    from ntcompile.generation.adapters import caches

    cache = caches.new_cache(model)
    model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), **cache_argument(model, cache))
    return caches.spec_of(cache, rows=1, length=1, source_length=0)[0]


def _use_of_memory(model: Any, length: int, token_ms: float) -> str:
    peak, source = torch.cuda.max_memory_allocated(), torch.empty(1 << 28, device=model.device)
    copy_ms = require_module("triton.testing").do_bench(source.clone, return_mode="median")
    cache = _cache_of(model)
    keys = sum(kv.page_bytes * min(kv.window or length, length) for kv in cache.layers) / PAGE_SIZE
    size = _weight_bytes_read(model) + keys + cache.state_bytes
    rate, bandwidth = size / token_ms / 1e6, 2 * source.nbytes / copy_ms / 1e6
    share = f"{rate:.0f} GB/s, {rate / bandwidth:.0%} of a copy's {bandwidth:.0f}"
    return f"a token reads {size / 1e9:.2f} GB at {share}; {peak / 1e9:.1f} GB were held at most"


@contextlib.contextmanager
def servers_for(model: Any, cases: Sequence[ServingCase]) -> Iterator[list[Any]]:
    """Each gets a KV cache of the same size."""
    cache, tokens = _cache_of(model), _MAX_CACHED_TOKENS
    token_bytes = sum(cache.page_bytes) // PAGE_SIZE or 1
    has_peer = cases[0].can_be_saved and not hasattr(model, "peft_config") and Vllm.is_installed()
    if model.device.type == "cuda":
        free = torch.cuda.mem_get_info()[0] - has_peer * _bytes_of(model)
        tokens = min(tokens, int(0.7 * free / (1 + has_peer)) // token_bytes)
    with contextlib.ExitStack() as stack:
        servers: list[Any] = [Ours(model, tokens)]
        if has_peer:
            longest = max(max(c.job.prompt_lengths) + max(c.job.new_tokens) for c in cases)
            # Beside states, its pages of keys are as large as a state, and so often half empty.
            states = cache.state_bytes * max(len(c.job.new_tokens) for c in cases) * 3 // 2
            servers.append(Vllm(model, tokens * token_bytes + states, longest))
        if cases[0].drafting is not None:
            servers.append(Ours(model, tokens, **cases[0].drafting(model)))
        for server in servers:
            stack.callback(server.close)
        yield servers


def _timed(server: Any, job: Job, prompts: Texts) -> tuple[float, Texts]:
    start = time.perf_counter()
    texts = server.serve(job, prompts)
    return 1000 * (time.perf_counter() - start), texts


def measure(model: Any, servers: list[Any], case: ServingCase) -> list[Result]:
    job, vocabulary = case.job, model.config.get_text_config().vocab_size
    servers = [*servers, Transformers(model)] if case.has_stock_loop else servers
    results = {s: Result(case.name, s.name, isinstance(s, Ours)) for s in servers}
    for server, result in results.items():
        try:
            prompts = job.prompts(vocabulary, turn=0)
            first_call, texts = _timed(server, job, prompts)
            result.first_call_s, result.error = (
                first_call / 1000,
                error_of(model, job, prompts, texts),
            )
        except Exception:  # One engine's failure is a result, and the other goes on.
            result.failure = traceback.format_exc()
        else:  # A peer that rounds more than we may still sets the time to beat.
            if not result.error <= (1 if result.ours else 4):
                result.failure = f"its error is {result.error:.2f} times what is allowed"
        progress(f"{case.name}, {server.name}: {result.failure or 'checked'}")

    times: dict[Any, list[list[float]]] = {s: [] for s in servers if not results[s].failure}
    if on_gpu := model.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for turn in range(_TURNS.stop):
        for server, taken in times.items():
            if turn < _TURNS.start or sum(whole for whole, _ in taken) < 1000 * _SECONDS:
                parts = enumerate((job, job.first_tokens()), 2 * turn + 1)
                taken.append([_timed(server, j, j.prompts(vocabulary, n))[0] for n, j in parts])
    for server, taken in times.items():
        result = results[server]
        # The lower median, because a size's second run still records its CUDA graph.
        result.milliseconds, result.first_token_ms = map(statistics.median_low, zip(*taken))
        result.tokens, later = sum(job.new_tokens), max(job.new_tokens) - 1
        result.token_ms = (result.milliseconds - result.first_token_ms) / later if later else None
        rounds, drafted = server.count_rounds() if result.ours else (0, 0)
        result.tokens_a_round = drafted / rounds if rounds else None
        if on_gpu and result.ours:
            result.peak_mib = (torch.cuda.max_memory_allocated() - _bytes_of(model)) / 2**20
            if len(job.new_tokens) == 1 and result.token_ms and not rounds:
                length = job.prompt_lengths[0] + job.new_tokens[0] // 2
                progress(f"{case.name}: {_use_of_memory(model, length, result.token_ms)}")
    return list(results.values())


def compare_engines(cases: Sequence[ServingCase]) -> Iterator[list[Result]]:
    """The results of each case. Those with the same builder share a model and its engines."""
    for build in dict.fromkeys(case.build for case in cases):
        model, own = build(), [case for case in cases if case.build == build]
        with servers_for(model, own) as servers:
            for case in own:
                yield measure(model, servers, case)
        del model, servers
        torch.cuda.empty_cache()
