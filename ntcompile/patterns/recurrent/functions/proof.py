"""Establish that a function is one of the candidates, for all values and all lengths."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from ntcompile._compat.fx import FakeTensorMode
from ntcompile._compat.symbolic import TorchDispatchMode
from ntcompile.fx.geometry import memory_order
from ntcompile.fx.rule import Decline, require
from ntcompile.ops.recurrent.gates import Formula, number, product
from ntcompile.patterns.recurrent.functions.audit import OPAQUE, Dependence, Operators, Sizes
from ntcompile.patterns.recurrent.functions.candidates import Candidate, Seen, candidates
from ntcompile.patterns.recurrent.functions.lengths import UNEVEN
from ntcompile.patterns.recurrent.functions.signatures import KEYS, STATE, VECTORS, Signature
from ntcompile.patterns.recurrent.functions.steps import Steps

# For a run and its twin. "r" is the number of heads in a group.
_TRIAL_SIZES = {"b": (2, 3), "g": (3, 2), "r": (2, 4), "k": (7, 3), "v": (9, 2)}
# A length that any function takes, and those for one that takes only whole chunks.
_SHORT, _CHUNKS = 5, (8, 16, 32, 64, 128, 256)
_TOLERANCE = 1e-9
_ANOTHER_FORMULA = "its function computes another formula"


class _InFloat64(TorchDispatchMode):
    """On the CPU. An opaque function becomes an analytic one that no other formula equals.

    So it cannot pass for the identity where random numbers happen not to reach its bounds.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, list[float]] = {}

    def _note(self, name: str, numbers: Any) -> None:
        known = self.seen.setdefault(name, [])
        known += (n for n in numbers if type(n) in (int, float) and n not in known)

    def _bent(self, name: str, x: Tensor, *numbers: Any) -> Tensor:
        if name.startswith("clamp") and numbers[0] in (
            None,
            math.inf if name == "clamp_max" else -math.inf,
        ):
            return x.clone()
        self._note(name, numbers)
        bend = 0.25 + zlib.crc32(repr((name, *map(float, numbers))).encode()) / 2**33
        return x + bend / (3 + (x - 1) ** 2)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__.rstrip("_")
        require(torch.Tag.nondeterministic_seeded not in func.tags, "its function is random")
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        if name not in OPAQUE:
            self._note(name, args[1:2])
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or not result.is_floating_point():
                return result
            return result.double().fill_(math.nan) if "empty" in name else result.double()
        x, *numbers = args
        if name == "clamp":
            low, high = (*numbers, None, None)[:2]
            result = self._bent("clamp_max", self._bent("clamp_min", x, low), high)
        else:
            result = self._bent(name, x if "clamp" in name else func(x.clone(), *numbers), *numbers)
        return result if name == func.overloadpacket.__name__ else x.copy_(result)


class Proof(NamedTuple):
    """`results` has the role of each leaf that the function returns: "output", "state" or None."""

    candidate: Candidate
    results: list[str | None]
    structure: Any
    # The output's dimensions in the op's order, and the op's further fields.
    output_dims: list[int]
    fields: dict[str, Any]
    # The function may take only lengths that are multiples of this.
    multiple: int


class _Run(NamedTuple):
    result: Any
    seen: Seen
    steps: Steps


class _Audit(NamedTuple):
    """The result is fake. `dtypes` are those of all that is computed from the arguments."""

    result: Any
    dtypes: set[torch.dtype]
    dependence: Dependence


@dataclasses.dataclass
class Trial:
    """A function, on tensors like a call's but small."""

    code: types.CodeType
    scope: dict[str, Any]
    arguments: Mapping[str, Any]
    signature: Signature
    # The call's own sizes, where they are constants, and the axes that keep them.
    sizes: Mapping[str, int]
    fixed: set[str]
    # The function may take only lengths that are multiples of this.
    multiple: int = 1

    def _run(self, steps: Steps, tensors: Mapping[str, Tensor]) -> Any:
        code, given = self.code, {**self.arguments, **tensors}
        cells = tuple(types.CellType(given.get(name)) for name in code.co_freevars)
        function = types.FunctionType(code, steps.scope(self.scope), closure=cells)
        names, starred, keywords = inspect.getargs(code)
        args = [*map(given.get, names[: code.co_argcount]), *given.get(starred or "", ())]
        kwargs = {name: given.get(name) for name in names[code.co_argcount :]}
        return steps.run(function, args, kwargs | given.get(keywords or "", {}))

    def hints(self, length: int, is_twin: bool = False) -> dict[str, int]:
        sizes = {
            a: self.sizes[a] if a in self.fixed else n[is_twin] for a, n in _TRIAL_SIZES.items()
        }
        return sizes | {"t": length}

    def _shape(self, dims: str, sizes: Mapping[str, Any]) -> list[Any]:
        return [sizes["g"] * sizes["r"] if letter == "h" else sizes[letter] for letter in dims]

    def random(self, length: int, is_twin: bool = False) -> dict[str, Tensor]:
        """Keys are about one long, and gates lie between zero and one."""
        generator, sizes, tensors = (
            torch.Generator().manual_seed(length),
            self.hints(length, is_twin),
            {},
        )
        for name, dims in self.signature.dims.items():
            x = torch.rand(
                self._shape(dims, sizes), generator=generator, dtype=torch.float64, device="cpu"
            )
            tensors[name] = 0.2 + 0.6 * x if len(dims) < 4 else (x - 0.5) * 3 / sizes["k"] ** 0.5
        return tensors

    def observe(self, tensors: Mapping[str, Tensor]) -> _Run | None:
        """None if the function raises."""
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        with contextlib.suppress(Exception), _InFloat64() as mode:
            return _Run(self._run(steps := Steps(), copies), mode.seen, steps)
        return None

    def audit(self, length: int, twin_length: int) -> _Audit:
        own, twin = self.observe(self.random(length)), self.observe(self.random(twin_length, True))
        if not (own and twin):
            raise Decline("its function raises at some sizes")
        hints, others = self.hints(length), self.hints(twin_length, True)
        sizes = Sizes({axis: (hints[axis], others[axis]) for axis in hints}, twin.steps)
        with FakeTensorMode():
            fakes = {
                name: torch.empty(self._shape(dims, hints), dtype=like.dtype, device=like.device)
                for name, dims in self.signature.dims.items()
                for like in [self.arguments[name]]
            }
            try:
                with Operators(fakes.values()) as operators:
                    result = self._run(sizes, fakes)
            except (TypeError, ValueError, RuntimeError, AssertionError) as error:
                raise Decline("its function cannot run on symbolic sizes") from error
        require(
            sizes.path == own.steps.path, "what its function does depends on the type or the device"
        )
        found = sizes.conclude()
        require(
            found.counted | found.deciding <= self.sizes.keys(),
            "its function depends on the batch's size",
        )
        self.fixed |= found.counted | found.deciding
        return (
            self.audit(length, twin_length)
            if found.deciding
            else _Audit(result, operators.dtypes, found)
        )

    def layouts(self, result: Any, length: int) -> list[str | None] | None:
        """The dimensions of each leaf of a result, if they are an output and perhaps a state."""
        known = {
            dims: self._shape(dims, self.hints(length))
            for dims in (VECTORS, "bhtv", self.signature.state)
        }
        own = self.signature.dims[self.signature.named(VECTORS)[0]]
        found: list[str | None] = []
        for leaf in tree_leaves(result):
            wanted = [self.signature.state] if any(found) else [own, VECTORS, "bhtv"]
            fitting = (
                dims for dims in wanted if isinstance(leaf, Tensor) and [*leaf.shape] == known[dims]
            )
            if (dims := next(fitting, None)) in {*found} - {None} or (
                dims is None and leaf is not None
            ):
                return None
            found.append(dims)
        return found if any(found) else None

    def results(self, tensors: Mapping[str, Tensor], length: int) -> list[Tensor] | None:
        """In the op's order."""
        seen = self.observe(tensors)
        if not (layouts := seen and self.layouts(seen[0], length)):
            return None
        pairs = zip(tree_leaves(seen[0]), layouts)  # type: ignore[index]
        return [x.transpose(1, 2) if dims == "bhtv" else x for x, dims in pairs if dims]


def _agrees(
    candidate: Candidate, tensors: Mapping[str, Tensor], results: list[Tensor], skip: int = 0
) -> bool:
    call = candidate.call(tensors, torch.permute)
    is_opaque = any(name in repr(candidate.gates) for name in OPAQUE)
    with _InFloat64() if is_opaque else contextlib.nullcontext():
        expected = call.reference()
    pairs = list(zip(results, expected))[skip:]
    return all((a - b).abs().max() <= _TOLERANCE * b.abs().max() < math.inf for a, b in pairs)


def _search(trial: Trial, length: int) -> Candidate | None:
    tensors = trial.random(length)
    seen, results = trial.observe(tensors), trial.results(tensors, length)
    if seen is None or results is None:
        return None
    factors = [*seen[1].get("mul", ()), *(1 / n for n in seen[1].get("div", ()) if n)]
    # The first tokens tell nearly all candidates apart.
    first = {
        n: x.narrow(d.index("t"), 0, _SHORT) if "t" in d else x
        for (n, x) in tensors.items()
        for d in [trial.signature.dims[n]]
    }
    for candidate in candidates(trial.signature, seen[1]):
        for scale in dict.fromkeys([1, *factors]):
            gates = candidate.gates | {"read": product(candidate.gates["read"], number(scale))}
            if _agrees(
                scaled := dataclasses.replace(candidate, gates=gates),
                first,
                [results[0][:, :_SHORT]],
            ):
                return scaled if _agrees(scaled, tensors, results) else None
    return None


def _inputs(formula: Formula) -> set[str]:
    return {leaf.first for leaf in formula.leaves() if leaf.function == "input"}


def _samples(
    trial: Trial, candidate: Candidate, lengths: list[int]
) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """With decays so slow that the first token still shows at the last, and then at far scales."""
    decay, named = candidate.gates["decay"], trial.signature.named
    is_logarithm = decay.function == "exp" and decay.first.function != "log"
    for length in lengths:
        tensors = trial.random(length)
        for name in _inputs(decay) - _inputs(candidate.gates["write"]):
            tensors[name] = (0 if is_logarithm else 1) - tensors[name] / length
        yield length, tensors
    tensors = trial.random(lengths[0])
    yield lengths[0], tensors | {name: tensors[name] * 1e-3 for name in named(KEYS)}
    yield (
        lengths[0],
        tensors | {name: tensors[name] * 1e9 for name in (*named(VECTORS), *named(STATE))},
    )


def _audits(trial: Trial, first_length: int) -> tuple[list[_Audit], list[int]]:
    """One for each path through the function, with several chunks, and the lengths to try."""
    step = trial.multiple
    audits = [trial.audit(first_length, first_length + step)]
    chunk, lengths = math.lcm(audits[0].dependence.chunk, step), []
    left = set(range(0, chunk, step))
    while left:
        length = max(2 * chunk, _SHORT) + (min(left, key=lambda rest: rest == 0) or chunk)
        audits.append(trial.audit(length, length + chunk + step))
        period, remainders = audits[-1].dependence.chunk, audits[-1].dependence.remainders
        require(chunk % period == 0 and _kinds(audits[-1]) == _kinds(audits[0]), UNEVEN)
        left = {rest for rest in left if rest % period not in remainders} - {length % chunk}
        lengths.append(length)
    edges = 2, 3, chunk - 1, chunk, chunk + 1, 3 * chunk + 6, 4 * step
    return audits, [n for n in dict.fromkeys([*edges, *lengths]) if n > 1 and n % step == 0]


def _kinds(audit: _Audit) -> Any:
    leaves, structure = tree_flatten(audit.result)
    return structure, [getattr(leaf, "dtype", None) for leaf in leaves]


def prove(trial: Trial) -> Proof | None:
    """None if the function does not take such tensors, or gives no output and state."""
    runs = ((n, trial.observe(trial.random(n))) for n in (_SHORT, *_CHUNKS))
    length, run = next(((n, run) for n, run in runs if run), (0, None))
    if run is None or not (layouts := trial.layouts(run.result, length)):
        return None
    trial.multiple = 1 if length == _SHORT else length
    audits, lengths = _audits(trial, length)
    candidate = require(_search(trial, length), _ANOTHER_FORMULA)
    for tried, tensors in _samples(trial, candidate, lengths):
        results = trial.results(tensors, tried)
        require(
            results and _agrees(candidate, tensors, results),
            f"{_ANOTHER_FORMULA} at {tried} tokens",
        )

    own = {torch.float32, *(trial.arguments[name].dtype for name in trial.signature.dims)}
    is_as_precise = all(audit.dtypes <= own for audit in audits)
    require(is_as_precise, "its function computes in another type than float32 and its arguments'")
    leaves, structure = tree_flatten(audits[-1].result)
    (output, dims), *state = [(leaf, dims) for leaf, dims in zip(leaves, layouts) if dims]
    fields = {
        "dtype": output.dtype,
        "state_dtype": state[0][0].dtype if state else None,
        "order": [VECTORS.index(dims[dim]) for dim in memory_order(output)],
    }
    roles = [layout and ("output" if "t" in layout else "state") for layout in layouts]
    return Proof(
        candidate, roles, structure, [VECTORS.index(d) for d in dims], fields, trial.multiple
    )
