"""Train a small sparse autoencoder, track its dead features and L0, and decode with zeros skipped.

The encoder's product, its ReLU and both counts are one kernel, in training too.
"""

from __future__ import annotations

import argparse
import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

from matplotlib.figure import Figure  # noqa: E402

import ntcompile  # noqa: E402

ROWS, WIDTH, FEATURES = 256, 32, 128
# A feature is dead once it has not fired for this many steps.
PATIENCE = 5


class SparseAutoencoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = torch.nn.Linear(WIDTH, FEATURES)
        # One row for each feature, so that the row of a feature that is zero can be skipped.
        self.decoder = torch.nn.Parameter(self.encoder.weight.detach().clone())

    def reconstruct(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x).relu() @ self.decoder

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        features = self.encoder(x).relu()
        error = (features @ self.decoder - x).square().mean()
        penalty = (features * self.decoder.norm(dim=1)).mean()
        fired = features > 0
        return error + 2 * penalty, fired.any(0), fired.sum(1).float().mean()


def plot(history: dict[str, list[float]], path: str) -> None:
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, len(history)), history.items()):
        axes.plot(values)
        axes.set(title=name, xlabel="step")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", default="column_sparsity.png", metavar="FILE")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = SparseAutoencoder().to(DEVICE)
    atoms = torch.randn(FEATURES // 2, WIDTH, device=DEVICE)

    def batch() -> torch.Tensor:
        return (torch.rand(ROWS, len(atoms), device=DEVICE) < 0.03).float() @ atoms

    report = ntcompile.explain(model)(batch())
    print("In training:", dict(report.fused + report.fusions))
    compiled = torch.compile(model, backend="ntops")
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    idle_steps = torch.zeros(FEATURES, device=DEVICE)
    history: dict[str, list[float]] = {"loss": [], "L0": [], "dead features": []}
    for step in range(arguments.steps + 1):
        optimiser.zero_grad()
        loss, fired, l0 = compiled(batch())
        loss.backward()
        optimiser.step()
        idle_steps = torch.where(fired, 0, idle_steps + 1)
        for values, value in zip(history.values(), (loss, l0, (idle_steps >= PATIENCE).sum())):
            values.append(value.item())
        if step % 20 == 0:
            print(f"step {step:3}:", ", ".join(f"{k} {v[-1]:.3g}" for k, v in history.items()))
    plot(history, arguments.plot)

    # A decoder this small would be read whole, were the kernels not forced.
    forced = {"options": {"ntops.force": True}}
    with torch.no_grad():
        x = atoms[:1]
        print("Decoding:", dict(ntcompile.explain(model.reconstruct, **forced)(x).fusions))
        decoded = torch.compile(model.reconstruct, backend="ntops", **forced)(x)
        torch.testing.assert_close(decoded, model.reconstruct(x))
    print(f"It agrees with eager. The plot is in {arguments.plot}.")


if __name__ == "__main__":
    main()
