"""Run a program under our backend, and say whose fault its differences from eager are."""

import dataclasses
from collections import Counter

import torch
from compiled import Compiled

import ntcompile
from fuzz import runs
from fuzz.differences import WARNED, Difference, differences
from fuzz.program import names_in
from fuzz.reference import Reference
from fuzz.upstream import BUGS

PASSED, NEEDS_CODEGEN, FAILED = "passed", "passed with codegen only", "FAILED"
UPSTREAM, LIMITED, EAGER_CRASHED = "upstream", "within a limit", "eager crashed"

# Under 3% of random programs are excused. A few more are allowed, as a small sample varies.
_MOST_EXCUSED, _BY_CHANCE = 0.04, 3


@dataclasses.dataclass
class Verdict:
    status: str
    # The kind of the difference, or the name of what excuses it.
    kind: str = ""
    detail: str = ""
    # The patterns and fusions that were applied.
    made: Counter = dataclasses.field(default_factory=Counter)


def excuses_too_many(statuses):
    """Whether a random sample, counted by status, says too little to pass."""
    excused = statuses[UPSTREAM] + statuses[LIMITED] + statuses[EAGER_CRASHED]
    return excused > _MOST_EXCUSED * statuses.total() + _BY_CHANCE


def _more_graphs(program, ours, peer):
    # A changed setting costs one more, by a limit in docs/usage.md.
    allowed = peer.graphs + (program.calls > 2 and "settings" in names_in(*program.body))
    if ours.graphs > allowed and not (ours.raised or peer.raised):
        yield Difference("more graphs", detail=f"{ours.graphs}, and Inductor has {peer.graphs}")


def _inductors_differences(program, codegen, run):
    """Where a listed bug stops Inductor, also those that it shows without that bug's trigger."""
    found = differences(run, Reference(program))
    for bug in (bug for bug in BUGS if run.raised and bug.shows_in(found[0])):
        for spared in bug.spared(program):
            found += _inductors_differences(spared, codegen, runs.under_inductor(spared, codegen))
    return found


def _blame(program, codegen, faults, inductors):
    bugs = []
    for fault in faults:
        bug = next((bug for bug in BUGS if bug.explains(program, fault, inductors)), None)
        if bug is None:
            alike = "; Inductor's is alike" * any(map(fault.is_like, inductors))
            return Verdict(FAILED, fault.kind, f"{fault}{alike}")
        bugs.append(bug)
    # A bug may hide one of ours, above all if it ends the run.
    for bug in dict.fromkeys(bugs):
        for spared in bug.spared(program):
            if (verdict := _judge(spared, codegen)).status == FAILED:
                return Verdict(FAILED, verdict.kind, f"behind '{bug.name}': {verdict.detail}")
    return Verdict(UPSTREAM, bugs[0].name, str(faults[0]))


def _judge(program, codegen):
    ours = runs.under_ntops(program, codegen)
    found = differences(ours, Reference(program))
    faults = [each for each in found if each.limit is None]
    if faults or (ours.graphs > 1 and program.calls > 1):
        peer = runs.under_inductor(program, codegen)
        faults += _more_graphs(program, ours, peer)
    if faults:
        verdict = _blame(program, codegen, faults, _inductors_differences(program, codegen, peer))
    else:
        verdict = Verdict(LIMITED, found[0].limit, str(found[0])) if found else Verdict(PASSED)
    return dataclasses.replace(verdict, made=ours.made)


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
        return str(runs.Raised.from_exception(error))
    said, made = reports[0].fused, backend.report.fused
    return None if +said == +made else f"it says {dict(said)}, and {dict(made)} was fused"


def check(program, codegen=False, explain=False, confirm=True):
    """Without `codegen` the graphs run as they are, and `confirm` retries a failure with it."""
    verdict = _judge(program, codegen)
    if verdict.status == FAILED and verdict.kind != WARNED and confirm and not codegen:
        confirmed = _judge(program, codegen=True)
        if confirmed.status == PASSED:
            verdict.status = NEEDS_CODEGEN
        elif confirmed.status != FAILED:
            verdict = confirmed
    if explain and verdict.status == PASSED and (detail := _misreport(program)):
        return Verdict(FAILED, "explain", detail, verdict.made)
    return verdict
