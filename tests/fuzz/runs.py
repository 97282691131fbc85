"""Run a program under our backend or under plain Inductor, and keep all that can be observed."""

import dataclasses
import traceback
import warnings
from collections import Counter

import torch
from compiled import Compiled, without_codegen
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from fuzz.program import results
from ntcompile.errors import BugWarning, FallbackWarning


@dataclasses.dataclass(frozen=True)
class Raised:
    type: str
    message: str
    # The function that raised it.
    place: str

    @classmethod
    def from_exception(cls, error):
        cause = getattr(error, "inner_exception", error)
        place = traceback.extract_tb(cause.__traceback__ or error.__traceback__)[-1].name
        return cls(type(cause).__name__, " ".join(str(cause).split()), place)

    def __str__(self):
        return f"{self.type} in {self.place}: {self.message[:300]}"


@dataclasses.dataclass
class Run:
    # By label, as `results` gives them. There are none if it raised.
    tensors: dict = dataclasses.field(default_factory=dict)
    raised: Raised | None = None
    graphs: int = 0
    # ntcompile's warnings that a rule raised, or that a kernel could not run.
    confessions: list = dataclasses.field(default_factory=list)
    # The patterns and fusions that were applied.
    made: Counter = dataclasses.field(default_factory=Counter)


def _run(program, backend):
    torch._dynamo.reset()
    counters.clear()
    module, run = program.load(), Run()
    options = module.OURS if isinstance(backend, Compiled) else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            compiled = torch.compile(module.f, backend=backend, options=options, **program.options)
            run.tensors = results(module, compiled)
        except Exception as error:
            run.raised = Raised.from_exception(error)
    run.graphs = counters["stats"]["unique_graphs"]
    run.confessions = [
        str(w.message) for w in caught if w.category in (BugWarning, FallbackWarning)
    ]
    return run


def under_ntops(program, codegen):
    """Without `codegen` the graphs run as they are, which saves compiling C++."""
    backend = Compiled(codegen)
    run = _run(program, backend)
    run.made = backend.report.fused + backend.report.fusions
    return run


def under_inductor(program, codegen):
    # A cached graph can lose its guard on a float, and would count for too few.
    patches = {"fx_graph_cache": False}

    def backend(module, inputs):
        if codegen:
            return compile_fx(module, inputs, compile_fx_inner, patches)
        return compile_fx(module, inputs, without_codegen, patches | {"shape_padding": False})

    return _run(program, backend)
