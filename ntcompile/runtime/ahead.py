"""Build kernels in other processes before a call needs them. They are handed over on disk.

A graph's calls are known, with symbolic sizes, once Inductor has written its code. Those of the
first run are built side by side. Those of other sizes can be built in the background.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import importlib
import itertools
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from ntcompile._compat import workers
from ntcompile._compat.triton import build_launcher
from ntcompile.ops import Op
from ntcompile.progress import showing
from ntcompile.runtime import cache
from ntcompile.runtime.candidates import LOWERINGS, choose
from ntcompile.runtime.device import DeviceInfo
from ntcompile.runtime.plan import Plan, meta_tensor

# For each symbol, the values that it may take.
Sizes = Mapping[str, Sequence[int]]

# A process cannot exit during a job, so one in the background stops this soon, and is resumed.
_SLICE_SECONDS = 1.0
# Of the workers, so that the background leaves the host to those who wait.
_BACKGROUND_SHARE = 0.25
# A process that ends sooner does not start workers for the background.
_PATIENCE_SECONDS = 5.0
# A worker must first import the kernels, so fewer are built sooner where they are called.
_LEAST_CALLS = 3


@dataclasses.dataclass(frozen=True)
class Layout:
    """A tensor. Its sizes are integers or sympy's expressions."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)


class Template(NamedTuple):
    """A call whose operands are layouts."""

    call: Op[Layout]
    gpu: DeviceInfo
    force: bool = False

    @property
    def symbols(self) -> list[sympy.Symbol]:
        sizes = (size for t in self.call.operands for size in (*t.shape, *t.strides, t.offset))
        return sorted({s for size in sizes for s in getattr(size, "free_symbols", ())}, key=str)

    def at(self, values: Sequence[int]) -> Op[Tensor]:
        """The call on meta tensors, given a value for each of `symbols`."""
        known = dict(zip(self.symbols, map(sympy.Integer, values)))

        def ints(*sizes: Any) -> list[int]:
            return [int(sympy.sympify(size).xreplace(known)) for size in sizes]

        return self.call.map(
            lambda t: meta_tensor(ints(*t.shape), ints(*t.strides), t.dtype, *ints(t.offset))
        )


class _Job(NamedTuple):
    template: Template
    # For each of the template's symbols.
    values: list[Sequence[int]]
    # The module that registers the op's lowering.
    lowering: str
    start: int = 0

    @property
    def marker(self) -> Any:
        """The entry that says that the job was done."""
        return cache.cache_path("built", (self.template, self.values))


_collected = threading.local()
_urgent: set[concurrent.futures.Future[Any]] = set()
_waiting: collections.deque[_Job] = collections.deque()
_submitted: set[str] = set()
_running = 0
_lock = threading.RLock()


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, Template]]:
    """The distinct calls of the graphs that this thread compiles meanwhile."""
    templates: dict[str, Template] = {}
    _collected.templates = templates
    try:
        yield templates
    finally:
        del _collected.templates


def expect(template: Template, earlier: dict[str, Template], hints: Sizes) -> None:
    """A graph will make this call after the `earlier` ones, and first at the sizes `hints`."""
    if (key := repr(template)) not in earlier:
        earlier[key] = vars(_collected).get("templates", {})[key] = template
        if len(earlier) >= _LEAST_CALLS:
            build_now(earlier.values(), hints)


def build_now(templates: Iterable[Template], sizes: Sizes) -> None:
    """`wait` returns when these are built. It does not wait for workers to start."""
    for job in _new_jobs(templates, sizes) if workers.are_ready() else ():
        with contextlib.suppress(RuntimeError):  # The pool has closed.
            _urgent.add(workers.submit(_build, job, float("inf")))


def wait() -> None:
    if futures := set(_urgent):
        with showing("building kernels"):
            concurrent.futures.wait(futures)
        _urgent.difference_update(futures)


def build_later(templates: Iterable[Template], sizes: Sizes) -> None:
    """For every combination of the sizes, in the background."""
    if jobs := list(_new_jobs(templates, sizes)):
        _waiting.extend(jobs)
        timer = threading.Timer(0 if workers.have_started() else _PATIENCE_SECONDS, _continue)
        timer.daemon = True
        timer.start()


def _new_jobs(templates: Iterable[Template], sizes: Sizes) -> Iterator[_Job]:
    for template in templates if workers.count() else ():
        if not template.gpu.interpreted and {*map(str, template.symbols)} <= sizes.keys():
            values = [sizes[str(symbol)] for symbol in template.symbols]
            job = _Job(template, values, LOWERINGS[type(template.call)].__module__)
            if (marker := job.marker).name not in _submitted and not cache.load(marker):
                _submitted.add(marker.name)
                yield job


def _continue(done: concurrent.futures.Future[_Job | None] | None = None) -> None:
    global _running
    with _lock:
        if done is not None:
            _running -= 1
            if done.exception() is not None:  # The pool has closed, or a worker has died.
                return
            _waiting.extend(filter(None, [done.result()]))
        while _waiting and _running < max(_BACKGROUND_SHARE * workers.count(), 1):
            _running += 1
            # The pool calls back under a lock that it also takes for a new job.
            threading.Thread(target=_submit, args=[_waiting.popleft()], daemon=True).start()


def _submit(job: _Job) -> None:
    with contextlib.suppress(RuntimeError):
        workers.submit(_build, job, _SLICE_SECONDS).add_done_callback(_continue)


def _build(job: _Job, seconds: float) -> _Job | None:
    """In a worker. Gives what is left of the job."""
    importlib.import_module(job.lowering)
    template, deadline = job.template, time.monotonic() + seconds
    for index, values in enumerate(itertools.product(*job.values)):
        if index > job.start and time.monotonic() > deadline:
            return job._replace(start=index)
        # A call that fails will say so when it is made.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if index >= job.start:
                choose(template.gpu, template.at(values), _build_plan, template.force)
    cache.store(job.marker, True)
    return None


def _build_plan(plan: Plan) -> None:
    for binary in plan.compile():
        build_launcher(binary)
