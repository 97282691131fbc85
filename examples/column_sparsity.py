"""Train a squared-ReLU layer, and watch how often each of its features fires.

The product, the activation and the column counts are one kernel, in training too.
"""

from __future__ import annotations

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

import ntcompile  # noqa: E402

ROWS, WIDTH, FEATURES, STEPS = 256, 32, 128, 60


class SparseAutoencoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = torch.nn.Linear(WIDTH, FEATURES)
        self.decode = torch.nn.Linear(FEATURES, WIDTH)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.encode(x).relu().square()
        error = (self.decode(features) - x).square().mean()
        return error + 2 * (features + 1e-8).sqrt().mean(), features.count_nonzero(0)


def main() -> None:
    torch.manual_seed(0)
    model = SparseAutoencoder().to(DEVICE)
    atoms = torch.randn(FEATURES // 2, WIDTH, device=DEVICE)

    def batch() -> torch.Tensor:
        return (torch.rand(ROWS, len(atoms), device=DEVICE) < 0.03).float() @ atoms

    print("Fused:", dict(ntcompile.explain(model)(batch()).fused))
    compiled = torch.compile(model, backend="ntops")
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(STEPS + 1):
        optimiser.zero_grad()
        loss, counts = compiled(batch())
        loss.backward()
        optimiser.step()
        if step % 15 == 0:
            density, silent = counts / ROWS, int((counts == 0).sum())
            print(
                f"step {step:3}: loss {loss.item():.3f}, a column is {density.mean():.0%} nonzero "
                f"on average and {density.max():.0%} at most, {silent} of {FEATURES} are all zero"
            )


if __name__ == "__main__":
    main()
