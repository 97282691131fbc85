"""Put the op in the place of such a function's calls, while Dynamo traces them."""

from __future__ import annotations

import contextlib
import functools
import operator
import traceback
import types
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar
from torch.utils._pytree import tree_leaves, tree_unflatten

from ntcompile._compat import frames
from ntcompile._compat.dynamo import graph_modules
from ntcompile._compat.fx import is_marked_dynamic
from ntcompile.errors import BugWarning
from ntcompile.fx.checks import GRADIENTS_ARE_ON, require_supported
from ntcompile.fx.nodes import aten, calls, is_tensor, value
from ntcompile.fx.rule import Decline, require
from ntcompile.fx.sizes import hint, known, may_guard_on, static, unify
from ntcompile.ops.recurrent.recurrence import MAX_KEY_SIZE
from ntcompile.patterns.recurrent.functions.proof import Proof, Trial, prove
from ntcompile.patterns.recurrent.functions.purity import is_constant, reads_of, used_names
from ntcompile.patterns.recurrent.functions.signatures import Signature, signatures
from ntcompile.patterns.recurrent.functions.steps import SYMBOLIC, concrete
from ntcompile.patterns.recurrent.step import DELTA_RULE, SCAN
from ntcompile.report import Declined

# A query, a key, a value and a gate.
_LEAST_TENSORS = 4


def _may_loop(code: types.CodeType) -> bool:
    has_parameters = code.co_argcount + code.co_kwonlyargcount >= _LEAST_TENSORS
    return has_parameters and not {"range", "cumsum"}.isdisjoint(code.co_names)


def _declined(code: types.CodeType, tensors: Collection[Tensor], reason: str) -> Declined:
    """The delta rule has two gates for each query, key and value, and the scan has one."""
    ranks = [tensor.ndim for tensor in tensors]
    name = DELTA_RULE if 2 * ranks.count(3) >= ranks.count(4) else SCAN
    return Declined(name, reason, f"{code.co_filename}:{code.co_firstlineno}")


def _is_setting(given: Any) -> bool:
    return all(is_constant(leaf) or isinstance(leaf, SYMBOLIC) for leaf in tree_leaves(given))


def _fix(numbers: Any) -> None:
    for number in tree_leaves(numbers):
        if isinstance(number, SYMBOLIC):
            guard_scalar(number)


class Recogniser:
    """It looks at each call of one compile, and proves each kind of call once."""

    def __init__(self, disabled: Collection[str]) -> None:
        self.disabled = {*disabled}
        self.declined: list[Declined] = []
        self._proofs: dict[str, Proof | Decline | None] = {}

    def __call__(self, frame: frames.Frame) -> None:
        tensors: dict[str, Tensor] = {}
        try:
            if not (self.disabled & {DELTA_RULE, SCAN} or torch.is_grad_enabled()):
                frame.prefer_pytorch()
            names = _used_names(frame.code) if _may_loop(frame.code) else ()
            if frame.count_tensors(names) >= _LEAST_TENSORS:
                given = {name: frame.value(name) for name in names}
                tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
                self._replace(frame, given, tensors)
        except frames.Unknown:
            return
        except Decline as decline:
            self.declined.append(_declined(frame.code, tensors.values(), str(decline)))
        except Exception:
            warnings.warn(
                f"This is a bug in ntcompile: it raised as it read `{frame.code.co_name}`, which "
                f"Dynamo traces instead. Please report it.\n{traceback.format_exc()}",
                BugWarning,
                stacklevel=1,
            )

    def _replace(
        self, frame: frames.Frame, given: dict[str, Any], tensors: dict[str, Tensor]
    ) -> None:
        # One token needs no loop, and the rules for a step read it.
        readings = [s for s in signatures(tensors) if not known(s.sizes(tensors)["t"] == 1)]  # type: ignore[index]
        if not readings or not all(x.is_floating_point() for x in tensors.values()):
            return
        is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
        require(not is_trained, GRADIENTS_ARE_ON)
        require(all(map(frames.is_plain_tensor, tensors.values())), "it takes a tensor subclass")
        require_supported(*tensors.values())
        settings = {name: x for name, x in given.items() if name not in tensors and _is_setting(x)}
        objects = {name: x for name, x in given.items() if name not in tensors.keys() | settings}
        reads = reads_of(frame.code, frame.globals, objects)
        require(not frame.has_changed(reads), "the graph changes what its function reads")
        numbers = [n for n in tree_leaves(settings) if isinstance(n, SYMBOLIC)]
        require(all(map(_may_fix, numbers)), "its function takes a number that must stay dynamic")

        settings = concrete(settings)
        kinds = {name: (x.dtype, x.device, x.shape) for name, x in tensors.items()}
        autocasts = {torch.is_autocast_enabled(x.device.type) for x in tensors.values()}
        if (key := repr((id(frame.code), kinds, settings, reads, autocasts))) not in self._proofs:
            before = repr(settings)
            found = _first_proof(frame, given | settings, tensors, readings)
            is_pure = repr(settings) == before
            self._proofs[key] = found if is_pure else Decline("its function changes an argument")
        if isinstance(proof := self._proofs[key], Decline):
            raise proof
        if (
            proof is None
            or (DELTA_RULE if "erase" in proof.candidate.gates else SCAN) in self.disabled
        ):
            return
        _guard_sizes(proof, tensors)
        frame.guard(list(reads.items()))
        _fix(numbers)
        _emit(frame, proof)


_used_names = functools.lru_cache(maxsize=64)(used_names)


def _may_fix(number: Any) -> bool:
    return hint(number) is not None and (isinstance(number, int) or not is_marked_dynamic(number))


def _first_proof(
    frame: frames.Frame,
    given: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    readings: list[Signature],
) -> Proof | Decline | None:
    """A function may count on the sizes of its keys and values, so those are tried second."""
    near_miss = None
    for keeps_sizes in (False, True):
        for signature in readings:
            own: Any = signature.sizes(tensors)
            sizes: Any = {axis: hint(own[axis]) for axis in "gkv"}
            sizes |= {"r": hint(own["h"]) // sizes["g"]} | (
                {"b": 1} if static(own["b"]) == 1 else {}
            )  # type: ignore[operator]
            fixed = {
                axis for axis, size in sizes.items() if size == 1 or (keeps_sizes and axis in "kv")
            }
            try:
                if proof := prove(Trial(frame.code, frame.globals, given, signature, sizes, fixed)):
                    return proof
            except Decline as decline:
                near_miss = near_miss or decline
        if near_miss:
            break
    return near_miss


def _guard_sizes(proof: Proof, tensors: Mapping[str, Tensor]) -> None:
    """The proof is for any batch and any length, but for these heads."""
    signature = proof.candidate.signature
    sizes: Any = signature.sizes(tensors)
    require(hint(sizes["k"]) <= MAX_KEY_SIZE, f"its keys have more than {MAX_KEY_SIZE} elements")  # type: ignore[operator]
    require(
        all(_may_fix(sizes[axis]) for axis in "ghkv"), "the sizes of its heads must stay dynamic"
    )
    for name, dims in signature.dims.items():
        require(
            unify(tensors[name].shape, [sizes[axis] for axis in dims]),
            "an operand may be broadcast",
        )
    is_whole = proof.multiple == 1 or (
        may_guard_on(sizes["t"]) and guard_or_false(sizes["t"] % proof.multiple == 0)
    )
    require(is_whole, "its function takes only whole chunks")
    _fix([sizes[axis] for axis in "ghkv"])


def _emit(frame: frames.Frame, proof: Proof) -> None:
    permute = functools.partial(frame.call, aten.permute.default)
    handles = {name: frame.handle(name) for name in proof.candidate.signature.dims}
    call = proof.candidate.call(handles, permute, **proof.fields)
    results = dict(zip(("output", "state"), frame.call(call.overload, *call.arguments().values())))
    if proof.output_dims != sorted(proof.output_dims):
        results["output"] = permute(results["output"], proof.output_dims)
    frame.finish(
        tree_unflatten([role and results[role] for role in proof.results], proof.structure)
    )


def recognising(disabled: Collection[str]) -> contextlib.AbstractContextManager[None]:
    """For a caller that runs Dynamo itself. It saves the first trace, which unrolls the loops."""
    return frames.intercepting(Recogniser(disabled))


def _is_second_turn(node: Node) -> bool:
    """Whether it may be a chunk's sum of decays, or a loop's second look at its tokens."""
    if not calls(node, operator.getitem):
        return calls(node, torch.cumsum, "cumsum")
    index = node.args[1] if isinstance(node.args[1], tuple) else ()
    return any(getattr(item, "start", item) == 1 for item in index)


def _loops(module: GraphModule) -> Iterator[tuple[types.CodeType, list[Tensor], bool]]:
    """The functions that Dynamo may have unrolled, the tensors they take, and if they train."""
    nodes = [node for inner in graph_modules(module) for node in inner.graph.nodes]
    traces = {node.stack_trace or "" for node in nodes if _is_second_turn(node)}
    for code in filter(_may_loop, frames.traced_codes() if traces else ()):
        if any((line := f", in {code.co_name}\n") in trace for trace in traces):
            inside = {n for n in nodes if n.op != "placeholder" and line in (n.stack_trace or "")}
            taken = {operand for node in inside for operand in node.all_input_nodes} - inside
            tensors = [value(n) for n in taken if is_tensor(n) and value(n).is_floating_point()]
            ranks = [tensor.ndim for tensor in tensors]
            if ranks.count(4) >= 3 and 3 in ranks and 2 not in ranks:
                yield code, tensors, any(value(n).grad_fn for n in filter(is_tensor, inside))


def retrace_if_unrolled(module: GraphModule, disabled: Collection[str]) -> list[Declined]:
    """From the backend. It returns only for a final graph, with what was declined in it."""
    if isinstance(recogniser := frames.interceptor(), Recogniser):
        declined, recogniser.declined = recogniser.declined, []
        return declined
    declined = []
    for code, tensors, is_trained in _loops(module) if {DELTA_RULE, SCAN} - {*disabled} else ():
        if not is_trained:
            frames.retrace_intercepting(Recogniser(disabled))
        declined.append(_declined(code, tensors, GRADIENTS_ARE_ON))
    return declined
