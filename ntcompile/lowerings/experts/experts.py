"""The candidates for `Experts` and `RoutedExperts`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ntcompile.lowerings.experts import by_expert, by_token, router
from ntcompile.ops import Experts, RoutedExperts
from ntcompile.ops.experts import MAX_ROUTED_TOKENS
from ntcompile.runtime import Candidates, DeviceInfo, Steps, TorchCall, lowers


def _has_few_pairs(call: Experts[Tensor]) -> bool:
    """Then few tokens share an expert, so grouping them would save less than it costs."""
    return call.ids.numel() <= call.down.shape[0] or call.shared is not None


def _ways(gpu: DeviceInfo, call: Experts[Tensor], output: Tensor) -> Iterator[Steps]:
    copy: Steps = []
    has_pair_inputs = call.up_input.operands or call.down_input.operands
    if has_pair_inputs and not call.ids.is_contiguous():
        copy.append(TorchCall(Tensor.copy_, (ids := call.ids.new_empty(call.ids.shape), call.ids)))
        call = replace(call, ids=ids)
    if _has_few_pairs(call):
        yield [*copy, *by_token.steps(gpu, call, output)]
    for is_small in (False, True) if call.shared is None else ():
        yield [*copy, *by_expert.steps(gpu, call, output, is_small)]


@lowers(Experts)
def lower(gpu: DeviceInfo, call: Experts[Tensor], outputs: list[Tensor]) -> Candidates:
    yield from _ways(gpu, call, outputs[0])


@lowers(RoutedExperts)
def lower_routed(gpu: DeviceInfo, call: RoutedExperts[Tensor], outputs: list[Tensor]) -> Candidates:
    choice = call.route.allocate()
    experts = call.given(*choice)
    # Every program would repeat the choice, and with groups that is several times the work.
    is_cheap = len(experts.x) <= MAX_ROUTED_TOKENS and call.route.groups is None
    if is_cheap and _has_few_pairs(experts) and not experts.up_input.operands:
        yield by_token.steps(gpu, experts, outputs[0], call.route)
    for steps in _ways(gpu, experts, outputs[0]):
        yield [router.launch(gpu, call.route, *choice), *steps]
