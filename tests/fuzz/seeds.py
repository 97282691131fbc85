"""Check the programs of seeds, in processes that may hang or crash."""

import dataclasses
import faulthandler
import gc
import logging
import multiprocessing
import os
import traceback
import warnings
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

import torch
from bounds import check_every_access

from fuzz.compare import EAGER_CRASHED, FAILED, Verdict, check
from fuzz.mutations import generate
from fuzz.shrink import shrink

_EXPLAIN_EVERY = 16


@dataclasses.dataclass(frozen=True)
class Settings:
    codegen_every: int = 10
    shrink_seconds: float = 0
    timeout: float = 300


def check_seed(seed, settings):
    program = generate(seed)
    codegen = bool(settings.codegen_every) and seed % settings.codegen_every == 0
    explain = seed % _EXPLAIN_EVERY == 1
    verdict = check(program, codegen, explain)
    if verdict.status != FAILED or not settings.shrink_seconds:
        return verdict

    def fails(program, codegen=False):
        again = check(program, codegen, verdict.kind == "explain", confirm=False)
        return (again.status, again.kind) == (FAILED, verdict.kind)

    codegen = codegen and not fails(program)
    smallest = shrink(program, lambda smaller: fails(smaller, codegen), settings.shrink_seconds)
    return dataclasses.replace(verdict, detail=f"{verdict.detail}\n\n{smallest.script}")


def _start_worker():
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    faulthandler.enable()
    check_every_access()
    # Tracing makes millions of objects, and the collector would keep looking through torch's own.
    gc.freeze()
    gc.set_threshold(100_000)


def _check_or_exit(seed, settings):
    faulthandler.dump_traceback_later(settings.timeout + settings.shrink_seconds, exit=True)
    try:
        return check_seed(seed, settings)
    except torch.AcceleratorError:  # It would fail every later seed of this worker.
        traceback.print_exc()
        os._exit(1)
    finally:
        faulthandler.cancel_dump_traceback_later()


def in_processes(seeds, settings, jobs):
    """Yields (seed, verdict). Each worker is a pool of its own, so that it can die alone."""

    def new_worker():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)

    waiting, running, idle = list(reversed(seeds)), {}, [new_worker() for _ in range(jobs)]
    while waiting or running:
        while waiting and idle:
            seed, worker = waiting.pop(), idle.pop()
            running[worker.submit(_check_or_exit, seed, settings)] = seed, worker
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            seed, worker = running.pop(future)
            if isinstance(error := future.exception(), BrokenProcessPool):
                worker = new_worker()
                # Generating a program runs it in eager, which has crashes of its own.
                if in_eager := worker.submit(generate, seed).exception():
                    worker = new_worker()
                status = EAGER_CRASHED if in_eager else FAILED
                yield seed, Verdict(status, "crash or hang", "its traceback is above")
            elif error:
                yield seed, Verdict(FAILED, "the fuzzer raised", repr(error))
            else:
                yield seed, future.result()
            idle.append(worker)
    for worker in idle:
        worker.shutdown()
