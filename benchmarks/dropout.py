"""Training at a model's default dropout, on a padded batch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ntcompile.tools.bench.workloads import Compile, Train

# Contenders draw different masks, so they are checked at a rate that drops nothing.
_CHECKED_RATE = 1e-12


def bert_base() -> Any:
    return _on_the_gpu(transformers.BertForMaskedLM, transformers.BertConfig())


def gpt2() -> Any:
    model = _on_the_gpu(transformers.GPT2LMHeadModel, transformers.GPT2Config(use_cache=False))
    model.loss_type = "ForCausalLM"  # Or transformers logs its guess, which breaks the graph.
    return model


def _on_the_gpu(kind: Any, config: Any) -> Any:
    torch.manual_seed(0)
    return kind(config).to("cuda", torch.bfloat16)


@contextlib.contextmanager
def _dropping_nothing(model: Any) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    with contextlib.ExitStack() as rates:
        for layer in layers:
            rates.callback(setattr, layer, "p", layer.p)
            layer.p = _CHECKED_RATE
        yield


@dataclasses.dataclass
class TrainWithDropout(Train):
    """The rows have from half of `length` tokens to all of them."""

    def setup(self, model: Any, compile: Compile) -> None:
        super().setup(model, compile)
        lengths = torch.linspace(self.length / 2, self.length, self.batch, device=model.device)
        self.visible = torch.arange(self.length, device=model.device) < lengths[:, None]
        self.labels = self.tokens.where(self.visible, -100)

    def step(self) -> None:
        self.model.zero_grad()
        self.call(self.tokens, attention_mask=self.visible, labels=self.labels).loss.backward()

    def outputs(self) -> list[Tensor]:
        torch.manual_seed(0)  # At any rate, Inductor drops a value when it draws an exact zero.
        with _dropping_nothing(self.model):
            return super().outputs()

    def reference(self) -> list[Tensor]:
        return self.outputs()
