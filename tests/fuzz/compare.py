"""Run a program in eager, under our backend and under plain Inductor, and say whose fault it is."""

import dataclasses
import traceback
import warnings
from collections import Counter

import torch
from compiled import Compiled
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

import ntcompile
from fuzz.program import names_in
from fuzz.reference import Reference, results

PASSED, FAILED, UPSTREAM, NEEDS_CODEGEN = "passed", "FAILED", "upstream", "passed with codegen only"


@dataclasses.dataclass
class Verdict:
    status: str
    kind: str = ""
    detail: str = ""
    # The patterns and fusions that were applied.
    made: Counter = dataclasses.field(default_factory=Counter)


@dataclasses.dataclass
class Run:
    # The details, by (kind, label).
    differences: dict
    graphs: int
    rewrote_attention: bool


def _inductor(codegen, **patches):
    # A cached graph can lose its guard on a float, and would count for too few.
    patches["fx_graph_cache"] = False

    def backend(module, inputs):
        if codegen:
            return compile_fx(module, inputs, compile_fx_inner, patches)
        skip = lambda module, *_, **__: make_boxed_func(module.forward)  # noqa: E731
        return compile_fx(module, inputs, skip, patches | {"shape_padding": False})

    return backend


def _strides(tensor):
    return [
        stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()
    ]


def _aliases(tensors, label):
    """Gradients are left out: autograd may or may not hand one tensor to two inputs."""
    if "gradient" in label or not tensors[label].numel():
        return []
    address = tensors[label].untyped_storage().data_ptr()
    return [
        k
        for k, t in tensors.items()
        if "gradient" not in k and t.untyped_storage().data_ptr() == address
    ]


def _differences(actual, reference, may_skip_keys):
    for label, eager in reference.eager.items():
        role = label.split("'")[1]
        if (ours := actual.get(label)) is None:
            if eager.any():
                yield (f"{role} missing", label), "it is None"
            continue
        facts = {
            "shape": (ours.shape, eager.shape),
            "dtype": (ours.dtype, eager.dtype),
            "strides": (_strides(ours), _strides(eager)),
            "aliasing": (_aliases(actual, label), _aliases(reference.eager, label)),
        }
        if ours.shape == eager.shape and (fault := reference.fault(label, ours, may_skip_keys)):
            yield (f"{role} values", label), fault
        for fact, (got, expected) in facts.items():
            if got != expected:
                yield (f"{role} {fact}", label), f"{got}, and eager's is {expected}"
    for label in actual.keys() - reference.eager.keys():
        if actual[label].nan_to_num().any():
            yield ("gradient values", label), "eager's is None"


def _describe(error):
    """The kind of an error is its type and, if it came through ntcompile, the last place there."""
    cause = getattr(error, "inner_exception", error)
    frames = traceback.extract_tb(cause.__traceback__)
    ours = [frame.name for frame in frames if frame.filename.startswith(ntcompile.__path__[0])]
    return (
        f"raises {type(cause).__name__}",
        "",
    ), f"{' '.join(ours[-1:])}: {' '.join(str(cause).split())[:300]}"


def _may_skip(program, report):
    """Whether a NaN may go unread, by one of the limits in docs/usage.md."""
    slices_logits = report.fused["linear_cross_entropy"] and "[:, :-1]" in "".join(program.body)
    return bool(report.fused["attention"] or report.fusions["linear_skip_zeros"] or slices_logits)


def _changes_a_setting(program):
    """That costs one more graph, by another of those limits."""
    return program.calls > 2 and "settings" in names_in(*program.body)


def _refusals_of_a_second_derivative(run):
    return {key for key, detail in run.differences.items() if "double backward" in detail}


def _run(program, reference, backend):
    torch._dynamo.reset()
    counters.clear()
    module = program.load()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            options = module.OURS if isinstance(backend, Compiled) else None
            compiled = torch.compile(module.f, backend=backend, options=options, **program.options)
            actual = results(module, compiled, program.calls)
        except Exception as error:
            differences = dict([_describe(error)])
        else:
            skips = isinstance(backend, Compiled) and _may_skip(program, backend.report)
            differences = dict(_differences(actual, reference, skips))
    for message in (str(warning.message) for warning in caught):
        if "bug in ntcompile" in message:
            differences["a rule raised", ""] = message
    return Run(
        differences,
        counters["stats"]["unique_graphs"],
        bool(counters["inductor"]["fuse_attention"]),
    )


def _judge(program, reference, codegen):
    backend = Compiled(codegen)
    ours = _run(program, reference, backend)
    made = backend.report.fused + backend.report.fusions
    if not ours.differences and (ours.graphs <= 1 or program.calls == 1):
        return Verdict(PASSED, made=made)

    peer = _run(program, reference, _inductor(codegen))
    excused = set(peer.differences)
    if ("raises ConstraintViolationError", "") in excused:
        # Its attention narrows a declared range. Without one, it shows its other faults.
        before = [line for line in program.before if "mark_dynamic" not in line]
        unranged = dataclasses.replace(program, before=before)
        excused |= set(_run(unranged, reference, _inductor(codegen)).differences)
    if peer.rewrote_attention and any("values" in kind for kind, _ in excused):
        # It is up to us to keep Inductor's attention rewrite from what it gets wrong.
        plain = _run(program, reference, _inductor(codegen, pattern_matcher=False))
        excused = {key for key in excused if "values" not in key[0] or key in plain.differences}
    if program.after and ("raises RuntimeError", "") in excused:
        # It stops at a write before the backward. Without those, it shows its other faults.
        calm, plain = reference.undisturbed, _inductor(codegen, pattern_matcher=False)
        excused |= set(_run(calm.program, calm, plain).differences)
    if any(kind.startswith("raises") for kind, _ in excused):
        excused |= {key for key in ours.differences if key[0].startswith("raises")}
    elif ours.graphs > peer.graphs + _changes_a_setting(program):
        ours.differences["more graphs", ""] = f"{ours.graphs}, and Inductor has {peer.graphs}"
    # AOTAutograd refuses a second derivative or drops it, depending on what the graph saves.
    if _refusals_of_a_second_derivative(peer):
        excused |= set(ours.differences)
    elif any(kind == "gradient missing" for kind, _ in excused):
        excused |= _refusals_of_a_second_derivative(ours)

    faults = [key for key in ours.differences if key not in excused]
    if faults and reference.repeats_a_write:  # No compiled program does.
        faults = [key for key in faults if key[0].startswith(("output", "a rule", "raises"))]
    for key in faults or ours.differences:
        return Verdict(
            FAILED if faults else UPSTREAM,
            key[0],
            f"{key[1]} {ours.differences[key]}".strip(),
            made,
        )
    return Verdict(PASSED, made=made)


def _misreport(program):
    """How `explain` differs from a compile of the first call, or None."""
    torch._dynamo.reset()
    module, backend, reports = program.load(), Compiled(), []
    given = program.options | {"options": module.OURS | {"ntops.force": True}}
    compiled = torch.compile(module.f, backend=backend, **given)
    explained = ntcompile.explain(module.f, **given)

    def both(*inputs):
        reports.append(explained(*module.make_inputs(0)))
        return compiled(*inputs)

    try:
        module.run(both, 0)
    except Exception as error:
        return " ".join(_describe(error)[0]) + _describe(error)[1]
    said, made = reports[0].fused, backend.report.fused
    return None if +said == +made else f"it says {dict(said)}, and {dict(made)} was fused"


def check(program, codegen=False, explain=False, confirm=True):
    """Without `codegen` the graphs run as they are, and `confirm` retries a failure with it."""
    reference = Reference(program)
    verdict = _judge(program, reference, codegen)
    if verdict.status == FAILED and confirm and not codegen:
        confirmed = _judge(program, reference, codegen=True)
        if confirmed.status != FAILED:
            verdict.status = NEEDS_CODEGEN if confirmed.status == PASSED else UPSTREAM
    if explain and verdict.status == PASSED and (detail := _misreport(program)):
        return Verdict(FAILED, "explain", detail, verdict.made)
    return verdict
