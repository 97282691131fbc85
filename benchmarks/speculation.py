"""What a round of drafts costs, and what lookup gains on real texts.

Random weights repeat themselves, so they measure only a round's time. The gain is measured with
the real weights of a small model.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from heads import add_mtp_head, eagle3_head
from shapes import HYBRID_LARGE, LARGE, Model
from texts import EDITS, QUESTIONS

import ntcompile
from ntcompile._compat.modules import shallow_copy
from ntcompile.generation import rounds
from ntcompile.generation.adapters.models import count_rounds
from ntcompile.tools.bench.jobs import Job, error_of
from ntcompile.tools.bench.servers import Ours

_CACHED_TOKENS, _TURNS, _LOOKUPS = 1 << 16, 5, 10
_DRAFTERS: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "lookup": (LARGE, lambda _: {"prompt_lookup_num_tokens": 4}),
    "eagle3": (LARGE, lambda model: {"assistant_model": eagle3_head("cuda", model.dtype)}),
    "mtp": (HYBRID_LARGE, lambda model: {"use_mtp": add_mtp_head(model) is not None}),
}


def _milliseconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def _require_right(model: Any, job: Job, prompts: Any, texts: Any) -> None:
    if not (error := error_of(model, job, prompts, texts)) <= 1:
        raise SystemExit(f"{job.name}: the error is {error:.2f} times what is allowed")


def round_servers(drafter: str, layers: int | None) -> list[Ours]:
    name, arguments = _DRAFTERS[drafter]
    model = Model(name, layers=layers)()
    return [Ours(model, _CACHED_TOKENS), Ours(model, _CACHED_TOKENS, **arguments(model))]


def _step_time(server: Ours, turn: int) -> float:
    """A longer text's extra time, over its extra steps."""
    times, steps = [], []
    for job in (Job.uniform(1, 128, 8), Job.uniform(1, 128, 128)):
        before, prompts = server.count_rounds()[0], job.prompts(1000, turn)
        times.append(_milliseconds(lambda: server.serve(job, prompts)))  # noqa: B023
        steps.append(server.count_rounds()[0] - before if server.drafting else job.new_tokens[0])
    return (times[1] - times[0]) / (steps[1] - steps[0])


@mock.patch.object(rounds, "_MAX_LOSS", float("inf"))  # Or missed drafts would pause the rounds.
def time_rounds(drafter: str, servers: Sequence[Ours]) -> None:
    job = Job.uniform(1, 128, 128)
    for server in servers:
        prompts = job.prompts(1000, 0)
        _require_right(server.model, job, prompts, server.serve(job, prompts))
    turns = [[_step_time(server, turn) for server in servers] for turn in range(_TURNS)]
    step, one_round = map(statistics.median, zip(*turns))
    print(
        f"{drafter}: a step {step:.3f} ms, a round {one_round:.3f} ms, {one_round / step:.2f} steps"
    )


class RealTexts:
    """Greedy answers, each up to its end token."""

    def __init__(self, source: str) -> None:
        self.plain = ntcompile.from_pretrained(source, dtype=torch.bfloat16, device_map="cuda")
        self.drafted = shallow_copy(self.plain)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)

        def prompts(texts: Sequence[str]) -> list[list[int]]:
            chats = [[{"role": "user", "content": text}] for text in texts]
            return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

        edits, questions = prompts(EDITS), prompts(QUESTIONS)
        # Each job is a list of batches.
        self.jobs = {
            "ten edits": [[prompt] for prompt in edits],
            "ten questions": [[prompt] for prompt in questions],
            "a batch of 64": [((edits + questions) * 4)[:64]],
        }

    def serve(self, batches: Any, drafts: int | None) -> list[list[int]]:
        model, texts = self.drafted if drafts else self.plain, []
        settings = {"max_new_tokens": 256, "do_sample": False, "prompt_lookup_num_tokens": drafts}
        for batch in batches:
            if len(batch) > 1:
                texts += ntcompile.generate_batch(model, batch, **settings)
            else:
                ids = torch.tensor(batch, device=model.device)
                text = ntcompile.generate(model, ids, attention_mask=ids >= 0, **settings)
                texts.append(text[0, ids.shape[1] :].tolist())
        return texts

    def time(self, name: str) -> None:
        batches, counts = self.jobs[name], []
        prompts = [prompt for batch in batches for prompt in batch]
        for drafts in (None, _LOOKUPS):
            texts = self.serve(batches, drafts)
            job = Job(name, tuple(map(len, prompts)), tuple(map(len, texts)))
            _require_right(self.plain, job, prompts, texts)
            counts.append(sum(job.new_tokens))
        before = count_rounds(self.drafted)
        turns = [
            [_milliseconds(lambda: self.serve(batches, n)) for n in (None, _LOOKUPS)]  # noqa: B023
            for _ in range(3)
        ]
        # In 16 bits a near tie may go the other way, so the texts' lengths can differ.
        plain, drafted = (1000 * n / statistics.median(ms) for n, ms in zip(counts, zip(*turns)))
        ran, tokens = (now - then for now, then in zip(count_rounds(self.drafted), before))
        print(f"{name}: {plain:.0f} tokens a second, and {drafted / plain:.2f}x with lookup")
        print(f"  rounds of {tokens / (ran or 1):.2f} made {tokens / 3 / counts[1]:.0%} of them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=[*_DRAFTERS, "texts"])
    parser.add_argument("--layers", type=int, help="of a model with random weights")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for texts")
    arguments = parser.parse_args()
    if arguments.case == "texts":
        texts = RealTexts(arguments.model)
        for name in texts.jobs:
            texts.time(name)
    else:
        time_rounds(arguments.case, round_servers(arguments.case, arguments.layers))


if __name__ == "__main__":
    main()
