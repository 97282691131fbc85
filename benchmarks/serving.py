"""Whole requests through our engine, beside vLLM where that is installed."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from selection import run
from shapes import A3B, GPT_OSS, HYBRID, LARGE, MEDIUM, SMALL, WINDOWED, Model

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
    Model(HYBRID): [ONE, Job.uniform(8, 128, 128)],
}


def cases() -> Iterator[ServingCase]:
    for model, jobs in JOBS.items():
        for job in jobs:
            name = ", ".join(filter(None, (model.name, model.quantized, job.name)))
            # vLLM loads Qwen3.5 only with its vision tower.
            yield ServingCase(name, model, job, model.quantized is None and model.name != HYBRID)


if __name__ == "__main__":
    sys.exit(run(__doc__, list(cases())))
