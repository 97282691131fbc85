"""An attached model under transformers' `pipeline` and TRL's `GRPOTrainer`, with random weights."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # Or TRL reports each trainer to the hub.

import tokenizers  # noqa: E402
import transformers  # noqa: E402
from shapes import MEDIUM, config_of  # noqa: E402

import ntcompile  # noqa: E402
from ntcompile.errors import FallbackWarning  # noqa: E402
from ntcompile.tools.bench.jobs import Job, error_of  # noqa: E402
from ntcompile.tools.models import random_model  # noqa: E402

_SMOL = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
_SMOL |= {"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152}
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 128}


def _tokenizer(size: int) -> Any:
    """Token 7 is the word w7."""
    vocabulary = {f"w{token}": token for token in range(size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def _text(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _medians(calls: list[Callable[[], Any]], repeats: int) -> list[float]:
    """The calls take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, own in zip(calls, times):
            start = _now()
            call()
            own.append(_now() - start)
    return list(map(statistics.median, times))


def _require(condition: bool, failure: str) -> None:
    if not condition:
        raise SystemExit(failure)


def pipeline(is_tiny: bool, dtype: torch.dtype) -> None:
    config = config_of(MEDIUM, bos_token_id=None, eos_token_id=None, **_TINY if is_tiny else {})
    model, tokenizer = random_model(config, DEVICE, dtype), _tokenizer(config.vocab_size)
    length, count = (4, 2) if is_tiny else (128, 128)
    job, settings = Job.uniform(1, length, count), {"max_new_tokens": count, "do_sample": False}
    (prompt,) = job.prompts(config.vocab_size, turn=0)
    ids, text = torch.tensor([prompt], device=DEVICE), _text(prompt)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)

    def piped() -> str:
        return pipe(text, **settings, return_full_text=False)[0]["generated_text"].strip()

    def direct() -> list[int]:
        mask = torch.ones_like(ids)
        return ntcompile.generate(model, ids, attention_mask=mask, **settings)[0, length:].tolist()

    (unattached,) = _medians([piped], 1 if is_tiny else 3)
    ntcompile.attach(model)
    _medians([direct, piped], 3)  # The steps are compiled and recorded.
    alone, attached = _medians([direct, piped], 1 if is_tiny else 15)
    tokens = direct()
    _require(piped() == _text(tokens), "the pipeline gave another text than ntcompile.generate")
    _require(error_of(model, job, [prompt], [tokens]) <= 1, "the tokens are wrong")
    print(
        f"{MEDIUM}, {length} + {count} tokens: ntcompile.generate {alone * 1e3:.1f} ms, pipeline "
        f"{attached * 1e3:.1f} ms attached ({attached / alone - 1:+.1%}) and "
        f"{unattached * 1e3:.0f} ms not",
        flush=True,
    )


class _StepTimes(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.graphs: list[int] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = _now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(_now() - self._start)
        self.graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _train(model: Any, job: Job, steps: int) -> list[float]:
    """The time of each step, with TRL's defaults: sampling, autocast and checkpointing."""
    import datasets
    import trl

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        _require(tuple(map(len, completion_ids)) == tuple(job.new_tokens), "a text is too short")
        return [sum(token % 2 for token in text) / len(text) for text in completion_ids]

    rows, count, times = len(job.new_tokens), job.new_tokens[0], _StepTimes()
    tokenizer = _tokenizer(model.config.vocab_size)
    tokenizer.pad_token = tokenizer.eos_token = f"w{model.config.vocab_size - 1}"
    prompts = [_text(job.prompts(model.config.vocab_size - 1, turn)[0]) for turn in range(steps)]
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=rows,
            num_generations=rows,
            max_completion_length=count,
            generation_kwargs={"min_new_tokens": count},
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
        )
        dataset = datasets.Dataset.from_dict({"prompt": prompts})
        trainer = trl.GRPOTrainer(
            model, reward, config, dataset, processing_class=tokenizer, callbacks=[times]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    _require(times.graphs[0] == times.graphs[-1], "a later step compiled again")
    return times.seconds


def grpo(is_tiny: bool, dtype: torch.dtype) -> None:
    def build() -> Any:
        return random_model(config_of(MEDIUM, **_TINY if is_tiny else _SMOL), DEVICE, dtype)

    job = Job.uniform(2, 4, 2) if is_tiny else Job.uniform(8, 64, 256)
    model = ntcompile.attach(build())
    ours = _train(model, job, 2 if is_tiny else 8)

    # The graphs that the trainer used must be right for the weights that it left.
    prompts, reference = job.prompts(model.config.vocab_size, turn=0), build()
    ids, count = torch.tensor(prompts, device=DEVICE), job.new_tokens[0]
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    texts = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[:, -count:]
    reference.bfloat16().load_state_dict(model.state_dict())
    _require(error_of(reference, job, prompts, texts.tolist()) <= 1, "the tokens are wrong")
    print("Attached, the steps take", *(f"{seconds:.2f}" for seconds in ours), "s", flush=True)

    theirs = _train(build(), job, 2 if is_tiny else 3)
    attached, unattached = statistics.median(ours[len(ours) // 2 :]), min(theirs[1:])
    print(
        f"SmolLM2-360M, a GRPO step of {len(prompts)} texts of {count} new tokens: "
        f"{attached:.2f} s attached and {unattached:.2f} s not ({unattached / attached:.1f}x)",
        flush=True,
    )


def main() -> None:
    cases = {"pipeline": pipeline, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)
    for name in [arguments.only] if arguments.only else cases:
        cases[name](arguments.tiny, getattr(torch, arguments.dtype))


if __name__ == "__main__":
    main()
