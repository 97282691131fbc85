"""Compare random programs with eager and Inductor. It fails if one does, or many are excused."""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict

import torch

# Triton reads this when it is imported, which `import torch` does not do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from fuzz import seeds
from fuzz.compare import FAILED, PASSED, excuses_too_many
from fuzz.mutations import generate


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead of a range")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--codegen",
        type=int,
        default=10,
        metavar="N",
        help="every Nth seed runs Inductor's code generation; 0 for none",
    )
    parser.add_argument(
        "--shrink",
        type=float,
        default=0,
        metavar="SECONDS",
        help="shrink each failure for this long, and print it as a script",
    )
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for a seed")
    parser.add_argument("--show", action="store_true", help="only print the programs")
    return parser.parse_args()


def main():
    arguments = _arguments()
    chosen = arguments.seeds or range(arguments.start, arguments.start + arguments.count)
    if arguments.show:
        print(*(generate(seed).script for seed in chosen), sep="\n\n")
        return 0
    statuses, made, kinds, start = Counter(), Counter(), defaultdict(list), time.monotonic()
    settings = seeds.Settings(arguments.codegen, arguments.shrink, arguments.timeout)
    for done, (seed, verdict) in enumerate(seeds.in_processes(chosen, settings, arguments.jobs), 1):
        statuses[verdict.status] += 1
        made.update(verdict.made.keys())
        if verdict.status != PASSED:
            kinds[verdict.status, verdict.kind].append(seed)
            print(f"seed {seed}: {verdict.status}: {verdict.kind}: {verdict.detail}", flush=True)
        if done % 50 == 0 or done == len(chosen):
            print(
                f"{done} programs in {time.monotonic() - start:.0f} s: {dict(statuses)}", flush=True
            )
    print(f"programs with each rule applied: {dict(made.most_common())}")
    for (status, kind), found in sorted(kinds.items()):
        print(f"{status}: {kind}: {len(found)}, seeds", *found[:20])
    if says_little := not arguments.seeds and excuses_too_many(statuses):
        print("FAILED: too many programs were excused")
    return int(says_little or statuses[FAILED] > 0)


if __name__ == "__main__":
    sys.exit(main())
