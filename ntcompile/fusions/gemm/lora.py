"""x @ weight.T + (t @ b.T + bias) * scale, where t is narrow  ->  the matmul's epilogue"""

from __future__ import annotations

import itertools
from typing import Any

from torch.fx import Node

from ntcompile.fusions.gemm.outputs import GemmOutput
from ntcompile.fx.algebra import scaled
from ntcompile.fx.checks import require_private, require_same_precision, require_supported
from ntcompile.fx.nodes import aten, calls, is_tensor, operands, shape
from ntcompile.fx.our_ops import producer
from ntcompile.fx.rule import Decline, Match, Stage, first_match, require, rule
from ntcompile.fx.search import walk_while
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import flat, is_exact, nearby_sources
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.epilogues import Add, AddScaled, Epilogue, LowRank
from ntcompile.ops.gemm.gathered import GatheredGemm, GatheredLowRank
from ntcompile.ops.gemm.gemm import MAX_RANK
from ntcompile.ops.gemm.weights import Dense


def _matmuls_near(node: Node) -> dict[Node, Gemm[Node]]:
    matmuls = filter(None, map(GemmOutput.of, nearby_sources(node)))
    return {matmul.output: matmul.call for matmul in matmuls}


def _is_adapted(result: Node, other: Node) -> bool:
    """Whether `result` comes from a matmul, and `other` from a narrower way round it."""
    bases, seconds = _matmuls_near(result), _matmuls_near(other)
    inputs = {flat(call.x) for output, call in bases.items() if output not in seconds}
    firsts = filter(None, (GemmOutput.of(flat(call.x)) for call in seconds.values()))
    return any(
        flat(first.call.x) in inputs and known(shape(first.output)[1] < shape(first.call.x)[1])
        for first in firsts
    )


def _second_matmul(update: Node) -> Any:
    """Where a batch mixes adapters, each row gathers its weight."""
    chain = list(walk_while(update, is_exact))
    gathered: Any = producer(chain[-1], GatheredGemm)
    return GemmOutput.of(update) if gathered is None else GemmOutput(gathered, chain)


def _as_epilogue(adapter: GemmOutput, base: GemmOutput, scale: Any) -> list[Epilogue[Node]]:
    call, rank = adapter.call, shape(adapter.call.x)[1]
    require(scale.is_number and scale.is_finite, "the adapter's scale is no finite constant")
    require(known(rank <= MAX_RANK), f"the adapter's rank is over {MAX_RANK}")
    is_narrow = known(4 * rank <= shape(base.call.x)[1])
    require(is_narrow, "the adapter's rank is over a quarter of its input's width")
    require(equal(shape(adapter.output), shape(base.output)), "the sum broadcasts")
    if isinstance(call, GatheredGemm):
        return [Add(GatheredLowRank(call.x, call.stacks[0], float(scale), call.ids))]
    (projection,) = call.projections
    require(isinstance(projection.weight, Dense), "the adapter's weight is quantised")
    biases = [part.addend for part in projection.epilogue if isinstance(part, Add)]
    is_plain = len(biases) == len(projection.epilogue) and all(map(is_tensor, biases))
    require(is_plain, "the adapter has an adapter of its own")
    update = LowRank(call.x, projection.weight.operands[0], float(scale))
    return [Add(update), *(AddScaled(bias, float(scale)) for bias in biases)]


def _take_in(total: Node, result: Node, other: Node) -> Match:
    scale, update = scaled(other)
    base, adapter = GemmOutput.of(result), _second_matmul(update)
    if not (base and adapter and calls(total, aten.add) and operands(total)):
        raise Decline("more than a constant scale and a plain sum joins the adapter to its base")
    epilogue = _as_epilogue(adapter, base, scale)
    found = Match(
        root=total,
        inputs=[result, update],
        rewrite=lambda edit: base.extend(edit, total, *epilogue),
    )
    inside = {total, *found.interior()}
    require(base.feeds_only([total]), "the matmul is also used without its adapter")
    require(adapter.feeds_only(inside), "the adapter's result is also used elsewhere")
    require_private(found.interior(), inside, "the adapter's result is")
    require(all(equal(shape(n), shape(total)) for n in (result, update)), "the sum broadcasts")
    require_supported(total)
    require_same_precision(found)
    return found


@rule("linear_lora", Stage.FUSION, aten.add.Tensor, aten.sub.Tensor)
def match(total: Node) -> Match | None:
    def match_pair(pair: tuple[Node, Node]) -> Match | None:
        try:
            return _take_in(total, *pair)
        except Decline:
            if _is_adapted(*pair):
                raise
        return None

    return first_match(
        match_pair, itertools.permutations(filter(is_tensor, total.all_input_nodes), 2)
    )
