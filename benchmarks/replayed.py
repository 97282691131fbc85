"""A decode step for models whose kernels take less time than the host needs to call them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ntcompile.tools.bench.workloads import Compile, Decode


@dataclasses.dataclass
class Replayed(Decode):
    """The compiled step in one CUDA graph, so contenders must record none of their own."""

    checked_steps: int = 40

    def setup(self, model: Any, compile: Compile) -> None:
        self.calls_to_make = 1 if compile is not None else torch.inf
        self.graph: Any = None
        super().setup(model, compile)

    def step(self) -> Tensor:
        if self.calls_to_make:  # The first compiles and tunes, which no graph may.
            self.calls_to_make -= 1
            return super().step()
        if self.graph is None:
            self.token, self.graph = self.tokens[0].clone(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.call(self.token, **self.cache_argument).logits
        self.token.copy_(next(self.pending))
        self.graph.replay()
        return self.logits
