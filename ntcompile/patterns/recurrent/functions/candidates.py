"""The formulas that a function's arguments may be meant for."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ntcompile.ops.recurrent.gates import ONE, Formula, Gates, number, product
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.patterns.recurrent.functions.signatures import GATES, KEYS, STATE, VECTORS, Signature

# For each ATen operator that a run has called, the numbers that it was given.
Seen = Mapping[str, list[float]]
_MAX_EPS = 1e-2
_IN_FLOAT64: Any = {"dtype": torch.float64, "state_dtype": torch.float64, "order": [0, 1, 2, 3]}


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The inputs of its gates are the names of arguments."""

    signature: Signature
    query: str
    key: str
    gates: dict[str, Formula]

    def call(
        self, tensors: Mapping[str, Any], permute: Callable[[Any, list[int]], Any], **fields: Any
    ) -> Recurrence[Any]:
        def operand(name: str) -> Any:
            return self.signature.canonical(name, tensors[name], permute)

        return Recurrence(
            query=operand(self.query),
            key=operand(self.key),
            value=operand(*self.signature.named(VECTORS)),
            gates=Gates.of(self.gates, operand),
            state=next(map(operand, self.signature.named(STATE)), None),
            transposed=self.signature.transposed,
            **fields or _IN_FLOAT64,
        )


def _norms(seen: Seen) -> Iterator[Callable[[Formula], Formula]]:
    """What may scale a query or a key, given the sum of its squares."""
    small = [n for name in ("add", "clamp_min") for n in seen.get(name, ()) if 0 < n < _MAX_EPS]
    if not seen.keys().isdisjoint(("rsqrt", "sqrt", "pow", "linalg_vector_norm")):
        for eps in map(number, [*small, 0]):
            yield lambda x, eps=eps: Formula("rsqrt", Formula("add", x, eps))  # type: ignore[misc]
            for function in ("clamp_min", "add") if eps.first else ():
                yield lambda x, eps=eps, f=function: Formula(
                    "div", ONE, Formula(f, Formula("sqrt", x), eps)
                )  # type: ignore[misc]
    yield lambda _: ONE


def _rate(name: str, bias: str | None, seen: Seen) -> Formula:
    """With the steps that the function was seen to make."""
    rate = Formula("input", name)
    rate = rate if bias is None else Formula("add", rate, Formula("input", bias))
    for function in ("softplus", "sigmoid"):
        rate = Formula(function, rate) if function in seen else rate
    for function in ("clamp_min", "clamp_max"):
        for bound in (n for n in seen.get(function, ()) if "linalg_vector_norm" not in seen):
            rate = Formula(function, rate, number(bound))
    return rate


def _steering(
    signature: Signature, seen: Seen
) -> Iterator[tuple[Formula, Formula, dict[str, Formula]]]:
    """A decay, a rate of writing and perhaps a skip, which between them use each argument once."""
    by_token, by_head = signature.named(GATES), signature.named("h")
    for roles in itertools.permutations(("speed", "skip", "bias"), len(by_head)):
        given = dict(zip(roles, by_head))
        skip = {"skip": Formula("input", given["skip"])} if "skip" in given else {}
        for first, *second in itertools.permutations(by_token):
            rate = _rate(first, given.get("bias"), seen)
            if "speed" in given and not second:
                yield Formula("exp", product(rate, Formula("input", given["speed"]))), rate, skip
            elif "speed" not in given:
                decay = Formula("input", second[0] if second else first)
                exponent = Formula("log", decay) if "log" in seen else decay
                for each in (Formula("exp", exponent), decay):
                    if second or "bias" not in given:
                        yield each, rate if second else ONE, skip
                if not second:
                    yield ONE, rate, skip


def candidates(signature: Signature, seen: Seen) -> Iterator[Candidate]:
    """None of them scales its query yet."""
    for norm, (decay, rate, skip) in itertools.product(_norms(seen), _steering(signature, seen)):
        query_norm, key_norm = (norm(Formula("squares", name)) for name in ("query", "key"))
        gates = {"decay": decay, "write": product(rate, key_norm), "read": query_norm} | skip
        erase = {"erase": product(rate, key_norm, key_norm, decay)}
        for more, names in itertools.product(
            (erase, {}), itertools.permutations(signature.named(KEYS))
        ):
            yield Candidate(signature, *names, gates | more)  # type: ignore[call-arg, arg-type]
