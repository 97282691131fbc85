"""Run sequences of requests through ntcompile and through transformers, and compare the results."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from fuzz_generation.worker import run, start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    total = Counter()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), start) as pool:
        for done, counts in enumerate(pool.map(run, seeds), 1):
            total += counts
            if done % 50 == 0 or done == len(seeds):
                print(f"{done} of {len(seeds)}: {dict(total)}", flush=True)
    return int(total["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
