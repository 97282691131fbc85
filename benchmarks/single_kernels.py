"""Each pattern alone: eager, Inductor at its best settings, PyTorch's libraries and ntops."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from selection import run
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntcompile.tools.bench.compare import Case
from ntcompile.tools.bench.contender import Contender, inductor, ntops
from ntcompile.tools.bench.workloads import Compile, Workload

OURS = ntops(options={"ntops.force": True})
TUNED = ntops("ntops, autotune", options={"ntops.force": True, "max_autotune": True})
PEERS = [inductor(), inductor("inductor, autotune", mode="max-autotune-no-cudagraphs")]


class Formula(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], shapes: list[Any], dtype: torch.dtype) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.inputs = torch.nn.ParameterList(
            torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes
        )

    def forward(self, first: Tensor | None = None) -> Any:
        own, *others = self.inputs
        return self.function(own if first is None else first, *others)


class Replay(Workload):
    """Calls of a formula in a CUDA graph, so that the host's share is not timed."""

    # A turn is milliseconds long, and differs from the next by a few percent.
    turns = 15
    repeats = 5
    max_steps = 4

    def __init__(self, memory_bound: bool = False) -> None:
        self.memory_bound = memory_bound

    def setup(self, model: Any, compile: Compile) -> None:
        super().setup(model, compile)
        self.compiled = False
        self.graph: Any = None
        self.firsts: list[Tensor | None] = [None] * self.repeats

    def begin_turn(self) -> None:
        if not self.memory_bound:  # Or the GPU is still throttled by the contender before.
            time.sleep(0.06)

    def step(self) -> None:
        if not self.compiled:
            self.call(self.firsts[0])
            self.compiled = True
            return
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                for first in self.firsts:
                    self.call(first)
        self.graph.replay()

    def outputs(self) -> list[Tensor]:
        results = self.call(self.firsts[0])
        if results[-1].dtype == torch.int64:  # Counts are exact for the values that came with them.
            counts = getattr(self.model.function, "keywords", {}).get("count", by_column)
            assert torch.equal(results[-1], counts(results[0])), "the counts are wrong"
        return [result.flatten()[::61].float() for result in results if result.is_floating_point()]

    def bytes_moved(self) -> int | None:
        tensors = [*self.model.inputs, *self.call(self.firsts[0])]
        return sum(tensor.nbytes for tensor in tensors) if self.memory_bound else None


class Varied(Replay):
    """Each call has its zeros elsewhere, or the rows that it reads would stay in L2."""

    repeats = 64

    def setup(self, model: Any, compile: Compile) -> None:
        super().setup(model, compile)
        self.firsts = [model.inputs[0].detach().roll(shift, -1) for shift in range(self.repeats)]


class WithGradients(Replay):
    """A forward and a backward pass of a formula whose result has its first input's shape."""

    trains = True

    def setup(self, model: Any, compile: Compile) -> None:
        super().setup(model, compile)
        forward, upstream = self.call, model.inputs[0].detach().roll(1)
        self.call = lambda first: torch.autograd.grad(forward(first), [*model.inputs], upstream)


def rms_norm(x: Tensor, weight: Tensor) -> list[Tensor]:
    wide = x.float()
    return [weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [F.layer_norm(x, weight.shape, weight, bias)]


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    first, second = x.chunk(2, -1)
    return [x * cos + torch.cat([-second, first], -1) * sin]


def silu_mul(gate: Tensor, up: Tensor) -> list[Tensor]:
    return [F.silu(gate) * up]


def by_column(y: Tensor) -> Tensor:
    return y.count_nonzero(0)


def padded(y: Tensor) -> Tensor:
    return ((y != 0) & (torch.arange(len(y), device=y.device) % 512 < 400)[:, None]).sum(0)


def above_a_threshold(y: Tensor) -> Tensor:
    return (y.abs() > 20).sum(0)


def zeros_in_total(y: Tensor) -> Tensor:
    return (y == 0).sum()


def alive(y: Tensor) -> Tensor:
    return y.any(0).long()


def by_token(y: Tensor) -> Tensor:
    return (y > 0).sum(1)


def counted_product(a: Tensor, b: Tensor, count: Callable[..., Any] = by_column) -> list[Tensor]:
    y = (a @ b).relu()
    return [y, count(y)]


def sparse_decoder(shift: float, hidden: Tensor, weight: Tensor) -> list[Tensor]:
    return [(hidden - shift).relu() @ weight]


def uncounted_product(a: Tensor, b: Tensor) -> list[Tensor]:
    """Our kernel without its count, which no pattern asks for."""
    import ntcompile.backend  # noqa: F401
    from ntcompile.ops import MatmulNnz
    from ntcompile.ops.gemm.epilogues import Activate

    return MatmulNnz(a=a, b=b, epilogue=(Activate("relu"),), counts=()).run(force=True)


def causal(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [F.scaled_dot_product_attention(q, k, v, is_causal=True)]


def unmasked(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [F.scaled_dot_product_attention(q, k, v)]


def causal_by(backend: str, *inputs: Tensor) -> list[Tensor]:
    with sdpa_kernel(getattr(SDPBackend, backend)):  # By name: the enum cannot be pickled.
        return causal(*inputs)


def _window_mask(length: int) -> Tensor:
    positions = torch.arange(length, device="cuda")
    return (positions <= positions[:, None]) & (positions > positions[:, None] - 1024)


def window(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [F.scaled_dot_product_attention(q, k, v, _window_mask(q.shape[2]))]


def window_with_ready_mask(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [F.scaled_dot_product_attention(q, k, v, _ready_mask(q.shape[2]))]


_ready_mask = functools.cache(_window_mask)


def _use(function: Callable[..., Any], formula: Formula) -> None:
    formula.function = function


def calling(name: str, function: Callable[..., Any], ours: bool = False) -> Contender:
    return Contender(name, patch=functools.partial(_use, function), ours=ours)


def cases() -> Iterator[Case]:
    def case(
        name: str,
        function: Any,
        shapes: list[Any],
        contenders: list[Contender],
        dtype: torch.dtype = torch.bfloat16,
        memory_bound: bool = False,
    ) -> Case:
        build = functools.partial(Formula, function, shapes, dtype)
        return Case(name, build, Replay(memory_bound), contenders)

    rows, table = (8192, 4096), (8192, 1, 128)
    for function, shapes in (
        (rms_norm, [rows, rows[1:]]),
        (layer_norm, [(32768, 768), (768,), (768,)]),
        (rope, [(8192, 32, 128), table, table]),
        (silu_mul, [rows, rows]),
    ):
        yield case(function.__name__, function, shapes, [*PEERS, OURS, TUNED], memory_bound=True)

    for width in (896, 4096):
        build = functools.partial(Formula, rms_norm, [(8192, width), (width,)], torch.bfloat16)
        forward = ntops("ntops, forward only", options={"ntops.disable": ["rms_norm_backward"]})
        contenders = [*PEERS, ntops(), forward]
        yield Case(f"rms_norm, gradients, {width}", build, WithGradients(), contenders)

    uncounted = calling("ntops, no count", uncounted_product, ours=True)
    for m, n, k in ((4096, 16384, 4096), (2048, 8192, 2048), (600, 3000, 5000)):
        contenders = [*PEERS, OURS, TUNED, uncounted, ntops("ntops, not forced")]
        yield case(f"matmul_nnz, {m} x {n} x {k}", counted_product, [(m, k), (k, n)], contenders)

    for count in (padded, above_a_threshold, zeros_in_total, alive, by_token):
        function, shapes = (
            functools.partial(counted_product, count=count),
            [(2048, 2048), (2048, 8192)],
        )
        yield case(f"matmul_nnz, {count.__name__}", function, shapes, [*PEERS, OURS, uncounted])
    dense = ntops("ntops, dense", options={"ntops.disable": ["linear_skip_zeros"]})
    for zeros in (0, 0.9, 0.99):
        function = functools.partial(sparse_decoder, NormalDist().inv_cdf(zeros or 1e-12))
        build = functools.partial(Formula, function, [(1, 16384), (16384, 4096)], torch.bfloat16)
        yield Case(f"skip zeros, {zeros:.0%}", build, Varied(), [*PEERS, OURS, dense])

    libraries = [
        calling("cuDNN", functools.partial(causal_by, "CUDNN_ATTENTION")),
        calling("FlashAttention-2", functools.partial(causal_by, "FLASH_ATTENTION")),
    ]
    for length, size in ((2048, 64), (2048, 128), (8192, 128), (3000, 256)):
        shapes = [(1, 32, length, size)] * 3
        yield case(f"causal, {length} x {size}", causal, shapes, [*libraries, OURS, TUNED])
    ready = calling("SDPA, mask built beforehand", window_with_ready_mask)
    yield case("window, 1024 of 16384", window, [(1, 32, 16384, 128)] * 3, [ready, PEERS[0], OURS])

    # With the long causal heads above, these are the classes that are left to the libraries.
    pair, heads = [PEERS[0], OURS], [(1, 32, 2048, 64)] * 3
    yield case("unmasked, 2048 x 64", unmasked, heads, pair)
    yield case("float32, causal, 2048 x 64", causal, heads, pair, torch.float32)
    square = [(1024, 1024)] * 2
    yield case("float32, matmul_nnz, 1024 cubed", counted_product, square, pair, torch.float32)


if __name__ == "__main__":
    sys.exit(run(__doc__, list(cases())))
