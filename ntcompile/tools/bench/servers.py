"""The engines that serve a job: ours, transformers' own loop, and vLLM where it is installed."""

from __future__ import annotations

import functools
import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import ntcompile
from ntcompile._compat.modules import shallow_copy
from ntcompile.dependencies import require_module
from ntcompile.tools.bench.jobs import Job

Texts = list[list[int]]


def _settings(job: Job) -> dict[str, Any]:
    settings = {"do_sample": job.top_p is not None, "eos_token_id": None, "repetition_penalty": 1.0}
    return settings | ({"top_p": job.top_p, "top_k": 0, "temperature": 1.0} if job.top_p else {})


def _as_one_batch(generate: Any, job: Job, prompts: Texts, device: torch.device) -> Texts:
    ids = torch.tensor(prompts, device=device)
    sizes = {"attention_mask": torch.ones_like(ids), "max_new_tokens": job.new_tokens[0]}
    return generate(ids, **sizes, **_settings(job))[:, ids.shape[1] :].tolist()


class Transformers:
    """`model.generate` with its defaults, for a job whose requests are of one size."""

    name = "transformers"

    def __init__(self, model: Any) -> None:
        self.model = model

    def serve(self, job: Job, prompts: Texts) -> Texts:
        return _as_one_batch(self.model.generate, job, prompts, self.model.device)


class Ours:
    """`drafting` has the arguments that ask for drafts."""

    def __init__(self, model: Any, cached_tokens: int, **drafting: Any) -> None:
        self.name = "ntcompile, with drafts" if drafting else "ntcompile"
        # A model keeps one idle engine, so two that take turns need a model each.
        self.model = shallow_copy(model) if drafting else model
        self.cached_tokens, self.drafting = cached_tokens, drafting

    def count_rounds(self) -> tuple[int, int]:
        from ntcompile.generation.adapters.models import count_rounds  # It imports transformers.

        return count_rounds(self.model) if self.drafting else (0, 0)

    def serve(self, job: Job, prompts: Texts) -> Texts:
        if job.is_uniform:
            generate = functools.partial(ntcompile.generate, self.model, **self.drafting)
            return _as_one_batch(generate, job, prompts, self.model.device)
        config = require_module("transformers").GenerationConfig
        configs = {count: config(max_new_tokens=count) for count in set(job.new_tokens)}
        return ntcompile.generate_batch(
            self.model,
            prompts,
            [configs[count] for count in job.new_tokens],
            max_cached_tokens=self.cached_tokens,
            **_settings(job),
            **self.drafting,
        )

    def close(self) -> None:
        pass


_llm: Any = None


def _start_vllm(folder: str, settings: dict[str, Any]) -> None:
    global _llm
    # It forks by default, which fails if importing the caller's main module has touched CUDA.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    _llm = require_module("vllm").LLM(folder, **settings)


def _serve_by_vllm(job: Job, prompts: Texts) -> Texts:
    settings = {"temperature": 0.0} if job.top_p is None else {"top_p": job.top_p}
    parameters = [
        require_module("vllm").SamplingParams(
            max_tokens=count, ignore_eos=True, detokenize=False, **settings
        )
        for count in job.new_tokens
    ]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return [list(r.outputs[0].token_ids) for r in _llm.generate(inputs, parameters, use_tqdm=False)]


def _stop_vllm() -> None:
    _llm.llm_engine.engine_core.shutdown()


class Vllm:
    """With its defaults and the same weights, but with no tokenizer and no prefix cache."""

    name = "vLLM"

    def __init__(self, model: Any, cache_bytes: int, max_length: int) -> None:
        """It starts in a process of its own, while this one goes on."""
        self._folder = tempfile.TemporaryDirectory()
        source = model.name_or_path if getattr(model, "is_quantized", False) else self._folder.name
        if source == self._folder.name:
            model.save_pretrained(source)
        settings = {
            "dtype": str(model.dtype).removeprefix("torch."),
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": max_length,
            "kv_cache_memory_bytes": cache_bytes,
            "gpu_memory_utilization": 0.05,  # With a cache size, it only has to be free.
        }
        if model.config.get_text_config() is not model.config:
            settings["language_model_only"] = True
        if "linear_attention" in (
            getattr(model.config.get_text_config(), "layer_types", None) or ()
        ):
            settings["gdn_prefill_backend"] = "triton"  # The other one needs FlashInfer.
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._process.submit(_start_vllm, source, settings)

    @staticmethod
    def is_installed() -> bool:
        return torch.cuda.is_available() and importlib.util.find_spec("vllm") is not None

    def serve(self, job: Job, prompts: Texts) -> Texts:
        self._started.result()
        return self._process.submit(_serve_by_vllm, job, prompts).result()

    def close(self) -> None:
        self._process.submit(_stop_vllm)
        self._process.shutdown()
        self._folder.cleanup()
