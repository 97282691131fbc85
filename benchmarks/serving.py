"""Whole requests through our engine, beside vLLM where that is installed."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from selection import run
from shapes import (
    A3B,
    GEMMA_A4B,
    GEMMA_E4B,
    GLM,
    GPT_OSS,
    HYBRID,
    HYBRID_A3B,
    HYBRID_LARGE,
    LARGE,
    MEDIUM,
    NEMOTRON,
    SMALL,
    WINDOWED,
    Model,
)

from ntcompile.tools.bench.jobs import Job
from ntcompile.tools.bench.serving import ServingCase

ONE = Job.uniform(1, 128, 128)
JOBS = {
    Model(SMALL): [ONE],
    Model(MEDIUM): [
        ONE,
        Job.uniform(32, 128, 128),
        Job.uniform(32, 128, 128, top_p=0.9),
        Job.uniform(128, 128, 128),
        Job.mixed(),
        Job.mixed(2560),
    ],
    Model(LARGE): [
        ONE,
        Job.uniform(1, 8192, 128),
        Job.uniform(8, 128, 128),
        Job.uniform(64, 128, 128),
        Job.mixed(),
    ],
    Model(LARGE, quantized="fp8"): [ONE],
    Model(LARGE, quantized="int4-tiled"): [ONE],
    Model(A3B): [ONE],
    Model(GPT_OSS, "eager", layers=4): [Job.uniform(1, 8, 256)],
    Model(WINDOWED): [Job.uniform(1, 512, 256)],
    Model(HYBRID, has_vision=True): [ONE],
    Model(HYBRID_LARGE, has_vision=True): [ONE, Job.uniform(64, 128, 128), Job.mixed()],
    Model(GEMMA_E4B): [ONE],
    Model(HYBRID_A3B, layers=8): [ONE],
    Model(NEMOTRON, layers=9): [ONE],
    Model(GEMMA_A4B, layers=8): [ONE],
    Model(GLM, layers=8): [Job.uniform(1, 1024, 128), Job.uniform(1, 8192, 128)],
}
_BESIDE_VLLM = SMALL, MEDIUM, LARGE, WINDOWED, A3B, HYBRID_LARGE


def cases() -> Iterator[ServingCase]:
    for model, jobs in JOBS.items():
        for job in jobs:
            name = ", ".join(filter(None, (model.name, model.quantized, job.name)))
            has_peer = model.quantized is None and model.name in _BESIDE_VLLM
            yield ServingCase(name, model, job, has_peer, has_stock_loop=has_peer and job == ONE)


if __name__ == "__main__":
    sys.exit(run(__doc__, list(cases())))
