"""The command line that the GPU benchmarks share."""

from __future__ import annotations

import argparse
import fnmatch
from collections.abc import Sequence

import torch

from ntcompile.errors import UsageError
from ntcompile.tools.bench.compare import Case
from ntcompile.tools.bench.output import add_arguments, run_and_report
from ntcompile.tools.bench.serving import ServingCase


def run(description: str | None, cases: Sequence[Case | ServingCase]) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", help="the cases to run, as in 'decode*1B'")
    parser.add_argument("--list", action="store_true", help="name the cases and stop")
    add_arguments(parser)
    arguments = parser.parse_args()
    chosen = {}
    for pattern in arguments.patterns or ["*"]:
        matching = {case.name: case for case in cases if fnmatch.fnmatch(case.name, pattern)}
        if not matching:
            parser.error(f"no case matches {pattern!r}; --list names them")
        chosen |= matching
    if arguments.list:
        print(*chosen, sep="\n")
        return 0
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    try:
        return run_and_report(list(chosen.values()), arguments)
    except UsageError as error:
        parser.error(str(error))
