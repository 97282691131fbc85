"""Fine-tune SmolLM2-135M with LoRA in transformers' Trainer, in eager and then with ntcompile.

It needs `pip install peft`. Without a GPU, pass --tiny.
"""

from __future__ import annotations

import argparse
import copy
import os
import tempfile
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

import peft  # noqa: E402
import transformers  # noqa: E402

import ntcompile  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M"
LINES = [
    "A decode step reads every weight once, so its speed is that of memory.",
    "A fused kernel keeps its intermediate results in registers.",
    "The logits of a large vocabulary take more memory than the model does.",
    "A wrong answer is worse than a missed fusion.",
]


class CompiledTrainer(transformers.Trainer):
    """accelerate refuses `torch_compile_backend="ntops"`, so the loss is compiled here.

    The function returns the loss alone, which lets ntcompile do without the whole logits.
    """

    def compute_loss(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None, **_: Any
    ) -> Any:
        return compiled_loss(model, **inputs, num_items_in_batch=num_items_in_batch)


def loss(model: Any, **inputs: Any) -> torch.Tensor:
    return model(**inputs, use_cache=False).loss


compiled_loss = torch.compile(loss, backend="ntops")


def load(tiny: bool) -> tuple[Any, list[list[int]]]:
    if tiny:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=1, vocab_size=128, initializer_range=0.2
        )
        return transformers.LlamaForCausalLM(config), [list(line[:24].encode()) for line in LINES]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(LINES)["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokens


def padded(tokens: list[int], length: int) -> dict[str, torch.Tensor]:
    ids = torch.tensor(tokens + [0] * (length - len(tokens)))
    mask = torch.arange(length) < len(tokens)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def train(trainer: Any, model: Any, examples: list[Any], steps: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=len(examples),
            learning_rate=2e-3,
            bf16=ON_GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        run = trainer(copy.deepcopy(model), arguments, train_dataset=examples)
        run.remove_callback(transformers.PrinterCallback)
        run.train()
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a random model of one small layer")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model, lines = load(arguments.tiny)
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters).to("cuda" if ON_GPU else "cpu")
    examples = [padded(line, max(map(len, lines))) for line in lines]
    batch = {name: row[None].to(model.device) for name, row in examples[0].items()}
    print("Fused:", dict(ntcompile.explain(loss)(model, **batch).fused))

    eager, ours = (
        train(trainer, model, examples, arguments.steps)
        for trainer in (transformers.Trainer, CompiledTrainer)
    )
    for step, losses in enumerate(zip(eager, ours), 1):
        print("step {:2}: loss {:.4f} in eager, {:.4f} with ntcompile".format(step, *losses))


if __name__ == "__main__":
    main()
