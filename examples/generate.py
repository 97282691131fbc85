"""Generate text through the ntops backend, and compare it with eager."""

from __future__ import annotations

import argparse
import os
import sys
import time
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


def timed(model: Any, **options: Any) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    tokens = model.generate(**options).cpu()
    return tokens[0, options["input_ids"].shape[1] :], time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=64 if ON_GPU else 4)
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens is at least 2, because the first token comes from eager's prefill")
    if not ON_GPU:
        print("There is no GPU, so the kernels run in Triton's interpreter. This is slow.")

    model, tokenizer = load(arguments.model)
    text = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt", return_token_type_ids=False).to(model.device)

    print("Finding what is fused in a decode step...", flush=True)
    cache = transformers.StaticCache(model.config, max_cache_len=prompt.input_ids.shape[1] + 1)
    model(**prompt, past_key_values=cache)
    report = ntcompile.explain(model)(prompt.input_ids[:, -1:], past_key_values=cache)
    print(f"Fused: {dict(report.fused)}; declined: {len(report.declined)}")

    options = {
        **prompt,
        "max_new_tokens": arguments.tokens,
        "do_sample": False,
        "cache_implementation": "static",
    }
    config = transformers.CompileConfig(backend="ntops")
    config._compile_all_devices = True  # Or transformers compiles nothing on a CPU.
    print("Compiling and generating...", flush=True)
    progress = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ours, _ = timed(model, **options, compile_config=config, streamer=progress)
    eager, _ = timed(model, **options, disable_compile=True)

    same = next((i for i, (a, b) in enumerate(zip(ours, eager)) if a != b), len(eager))
    print(f"Tokens that agree with eager: the first {same} of {len(eager)}")
    if ON_GPU:
        for name, how in (
            ("eager", {"disable_compile": True}),
            ("ntops", {"compile_config": config}),
        ):
            tokens, seconds = timed(model, **options, **how)
            print(f"{name}: {len(tokens) / seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
