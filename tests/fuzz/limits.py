"""Where eager is not the only right answer: the limits in docs/numerics.md, and SDPA's definition.

A limit takes the program and what was fused in it. It yields functions that, like
`Reference.accepts`, say which elements of a result are right.
"""

import functools
import itertools
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuzz.program import names_in
from fuzz.reference import Reference, numbers


def _as_a_whole(reference, role=""):
    def accepts(label, actual):
        return role in label and label in reference.eager and reference.accepts(label, actual).all()

    return accepts


def _stable_topk(scores, k):
    return tuple(each[..., :k] for each in scores.sort(descending=True, stable=True))


def _tied_scores(program, made):
    """PyTorch defines no choice among them, and the router takes the first."""
    if "topk" in names_in(*program.body):
        stable = functools.partial(mock.patch.object, torch.Tensor, "topk", _stable_topk)
        yield _as_a_whole(Reference(program, stable))


def _unless_read(program, planted):
    """The results with ordinary numbers in place of these, where it does not matter which."""

    def planting(number):
        instead = {line: f"{line.rpartition(',')[0]}, {number})" for line in planted}
        return Reference(program.but(before=[instead.get(line, line) for line in program.before]))

    first, second = planting(0.5), planting(-1.25)

    def accepts(label, actual):
        one, other = numbers(first.exact[label]), numbers(second.exact[label])
        return one.isclose(other, 1e-12, 1e-12, equal_nan=True) & first.accepts(label, actual)

    return accepts


def _unread_values(program, made):
    """At hidden keys, in skipped rows of a weight, or in sliced logits."""
    slices_logits = made["linear_cross_entropy"] and "[:, :-1]" in "".join(program.body)
    if made["attention"] or made["linear_skip_zeros"] or slices_logits:
        planted = [line for line in program.before if line.startswith("poison")]
        for count in range(len(planted), 0, -1):
            for hidden in itertools.combinations(planted, count):
                yield _unless_read(program, hidden)


def _infinite_expansion(program, made):
    """Latent attention sums before it expands, so it meets an infinite weight only once."""
    if made["latent_attention"] and any(line.startswith("poison(w") for line in program.before):
        eager = Reference(program).eager
        yield lambda label, actual: numbers(eager[label]).isnan() & numbers(actual).isinf()


def _sdpas_formula(program, made):
    """Its kernels differ from it on a row of padding, a negative scale, and where NaNs spread."""
    if made["attention"] and "scaled_dot_product_attention" in names_in(*program.body):
        yield Reference(program, functools.partial(sdpa_kernel, SDPBackend.MATH)).accepts


def _checkpoint_whose_inputs_change(program, made):
    """Eager runs the block again in the backward: it reads new values, and repeats its writes."""
    if program.checkpoint is not None:
        yield _as_a_whole(Reference(program.but(checkpoint=None, after=[])), "gradient")
        yield _as_a_whole(Reference(program, gradients=lambda *_: ()))


LIMITS = {
    "tied scores": _tied_scores,
    "unread values": _unread_values,
    "an infinite expansion": _infinite_expansion,
    "SDPA's formula": _sdpas_formula,
    "a checkpoint whose inputs change": _checkpoint_whose_inputs_change,
}
