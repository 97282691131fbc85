"""One training step of a transformer block under DDP, FSDP2 and tensor parallelism.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

With fewer GPUs than processes, it uses gloo and Triton's interpreter.
"""

from __future__ import annotations

import copy
import os
import sys
from typing import Any

import torch

ON_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
if not ON_GPUS:  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

import torch.distributed as dist  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, init_device_mesh, parallel  # noqa: E402

import ntcompile  # noqa: E402

WIDTH, HEAD_SIZE = 64, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        heads = (f(normed).unflatten(2, (-1, HEAD_SIZE)) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*(h.transpose(1, 2) for h in heads), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def tensor_parallel(block: Block, mesh: Any) -> nn.Module:
    """Attention gets each rank's local heads, since `use_local_output` is the default."""
    plan: dict[str, Any] = {
        name: parallel.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")
    }
    plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
    return parallel.parallelize_module(block, mesh, plan)


def main() -> None:
    if "RANK" not in os.environ:
        raise SystemExit(f"start this with torchrun:\n\n{__doc__.splitlines()[2]}")
    device = "cuda" if ON_GPUS else "cpu"
    dist.init_process_group("nccl" if ON_GPUS else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    eager, x = Block().to(device), torch.randn(2, 24, WIDTH, device=device)
    eager(x).square().sum().backward()

    strategies: dict[str, Any] = {
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP2": lambda block: fully_shard(block, mesh=mesh),
        "tensor parallel": lambda block: tensor_parallel(block, mesh),
    }
    for name, distribute in strategies.items():
        fused = ntcompile.explain(distribute(copy.deepcopy(eager)))(x).fused
        block = copy.deepcopy(eager)
        torch.compile(distribute(block), backend="ntops")(x).square().sum().backward()
        for ours, theirs in zip(block.parameters(), eager.parameters()):
            gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
            torch.testing.assert_close(gradient, theirs.grad, rtol=1e-4, atol=1e-4)
        print(f"rank {dist.get_rank()}, {name}: gradients agree, fused {sorted(fused.items())}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads outlive their group, and abort a process if they free a tensor as Python exits.
    sys.stdout.flush()
    os._exit(0)
