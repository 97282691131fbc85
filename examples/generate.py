"""Generate text with ntcompile.generate, and compare it with transformers' own loop."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

import transformers  # noqa: E402

import ntcompile  # noqa: E402


def load(name: str) -> tuple[Any, Any]:
    # float32 keeps near ties from parting the two runs. A GPU is here for speed.
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {str(error).strip().splitlines()[0]}")
    return model.to("cuda" if ON_GPU else "cpu").eval(), tokenizer


def timed(generate: Callable[..., torch.Tensor], **options: Any) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    tokens = generate(**options).cpu()
    return tokens[0, options["input_ids"].shape[1] :], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=64 if ON_GPU else 4)
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens is at least 1")
    if not ON_GPU:
        print("There is no GPU, so the kernels run in Triton's interpreter. This is slow.")

    model, tokenizer = load(arguments.model)
    text = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt", return_token_type_ids=False).to(model.device)
    options = {**prompt, "max_new_tokens": arguments.tokens, "do_sample": False}

    generate = functools.partial(ntcompile.generate, model)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ours, _ = timed(generate, **options, streamer=streamer)
    eager, _ = timed(model.generate, **options)

    same = next((i for i, (a, b) in enumerate(zip(ours, eager)) if a != b), len(eager))
    print(f"Tokens that agree with eager: the first {same} of {len(eager)}")
    if ON_GPU:
        generate(**options)  # The second request of a shape records its prefill.
        for name, function in (
            ("model.generate", model.generate),
            ("ntcompile.generate", generate),
        ):
            tokens, seconds = timed(function, **options)
            print(f"{name}: {len(tokens) / seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
