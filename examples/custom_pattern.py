"""Fuse a formula of your own, with a kernel of your own. Without a GPU it is interpreted."""

import functools
import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Before Triton is imported.

import ninetoothed  # noqa: E402
import ninetoothed.language as ntl  # noqa: E402

import ntcompile  # noqa: E402


def squared_relu_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate.relu().square() * up


def arrangement(*tensors: ninetoothed.Tensor) -> tuple[ninetoothed.Tensor, ...]:
    return tuple(tensor.tile((1024,)) for tensor in tensors)


def application(gate, up, output):  # noqa: ANN001, ANN201  (NineToothed reads the annotations.)
    rectified = ntl.where(gate < 0, 0.0, gate)
    output = rectified * rectified * up  # noqa: F841


@functools.cache  # Made at the first launch, where ntcompile stands in for a missing GPU.
def make_kernel() -> object:
    tensors = [ninetoothed.Tensor(1) for _ in range(3)]
    return ninetoothed.make(arrangement, application, tensors, num_warps=4, num_stages=1)


def launch(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    output = torch.empty_like(gate)
    make_kernel()(gate.flatten(), up.flatten(), output.flatten())
    return output


def mlp(x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor) -> torch.Tensor:
    return (x @ w_up) * torch.relu(x @ w_gate) ** 2  # Other sizes, and the other order.


examples = [torch.randn(4, 8), torch.randn(4, 8)]
pattern = ntcompile.Pattern("squared_relu_gate", squared_relu_gate, launch, examples)
options = {"ntops.patterns": [pattern]}

inputs = [torch.randn(shape, device=DEVICE) for shape in ((50, 16), (16, 96), (16, 96))]
print(ntcompile.explain(mlp, options=options)(*inputs))
compiled = torch.compile(mlp, backend="ntops", options=options)
torch.testing.assert_close(compiled(*inputs), mlp(*inputs), rtol=1e-4, atol=1e-4)
print("\nThe compiled model agrees with eager.")
