"""Decide whether a result is wrong, or only rounded in another way."""

import dataclasses
import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_leaves_with_path

from fuzz.program import names_in

_FLOAT64 = dict.fromkeys(("DTYPE", "WIDE", "HALF"), torch.float64)
_NUDGED_RUNS = 6


def results(module, function, calls):
    """Each tensor that the caller ends up with, by a label such as `[0]['gradient'][1]`."""
    leaves = tree_leaves_with_path([module.run(function, call) for call in range(calls)])
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _largest(tensor):
    finite = tensor[tensor.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


class _Ties(TorchFunctionMode):
    """Notices a `topk` among equal scores, where PyTorch defines no choice."""

    found = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.topk and args[0].ndim:
            ordered = args[0].detach().nan_to_num().sort().values
            self.found |= bool((ordered.diff() == 0).any())
        return function(*args, **(kwargs or {}))


class _HiddenKeysUnread(TorchFunctionMode):
    """SDPA adds its mask, so a key that is infinite spreads to the queries that cannot see it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_sdpa = function is F.scaled_dot_product_attention
        return (self._sdpa if is_sdpa else function)(*args, **(kwargs or {}))

    @staticmethod
    def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        scores_shape = (query.shape[-2], key.shape[-2])
        visible = query.new_ones(scores_shape, dtype=torch.bool).tril() if is_causal else attn_mask
        if getattr(visible, "dtype", None) != torch.bool:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        if options.get("enable_gqa"):
            group = query.shape[-3] // key.shape[-3]
            key, value = (x.repeat_interleave(group, -3) for x in (key, value))
        scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
        scores = scores.masked_fill(~visible, -math.inf)
        is_empty = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ value


class Reference:
    """A program's results in eager and in float64.

    The promise is twice eager's error plus one rounding. A small tensor's error is one draw of few
    roundings, and is often zero by luck. So a result beyond the promise gets a second hearing,
    against the worst of several eager runs whose inputs are off by one rounding.
    """

    def __init__(self, program):
        self.program = program
        is_mixed = {"HALF", "autocast"} & names_in(
            *program.decorators, *program.body, *program.inputs.values()
        )
        self.eps = torch.finfo(torch.bfloat16 if is_mixed else getattr(torch, program.dtype)).eps
        # Then nothing tells which of eager's numbers were NaN because of a hidden key.
        self.hides_nans = {"poison", "nan_to_num"} <= names_in(*program.before, *program.body)
        self.eager = self._run()

    def _run(self, **replacements):
        module = self.program.load(**replacements)
        return results(module, module.f, self.program.calls)

    @functools.cached_property
    def exact(self):
        try:
            return self._run(**_FLOAT64)
        except RuntimeError:  # In float64 a cast is no copy, so a write may reach a saved tensor.
            return self.eager

    @functools.cached_property
    def has_ties(self):
        with _Ties() as ties:
            self._run()
        return ties.found

    @functools.cached_property
    def repeats_a_write(self):
        """Eager runs a checkpointed block again in the backward, with its writes to the inputs."""
        if self.program.checkpoint is None:
            return False
        twice, once = self.undisturbed.eager, self.undisturbed.uncheckpointed.eager
        repeated = (k for k in once if "input" in k and once[k]._version != twice[k]._version)
        # A write of the same values shows too, where it undoes one made before the backward.
        return any(
            not torch.equal(once[k].nan_to_num(), run[k].nan_to_num())
            for k in repeated
            for run in (twice, self.eager)
        )

    @functools.cached_property
    def undisturbed(self):
        """Without the writes before the backward, which eager's checkpoint reads unawares."""
        return Reference(dataclasses.replace(self.program, after=[]))

    @functools.cached_property
    def uncheckpointed(self):
        """Eager's checkpoint also reads, the second time, what the block wrote to its inputs."""
        return Reference(dataclasses.replace(self.program, checkpoint=None))

    @functools.cached_property
    def by_definition(self):
        """SDPA's kernels may keep a NaN from a hidden key's gradient, and its formula does not."""
        with sdpa_kernel(SDPBackend.MATH):
            return self._run()

    @functools.cached_property
    def unpoisoned(self):
        """Exact runs without each subset of the planted values, since only some may be hidden."""
        planted = [line for line in self.program.before if line.startswith("poison")]
        runs = []
        for count in range(len(planted), min(len(planted), 1) - 1, -1):
            for dropped in itertools.combinations(planted, count):
                before = [line for line in self.program.before if line not in dropped]
                runs.append(Reference(dataclasses.replace(self.program, before=before)).exact)
        with _HiddenKeysUnread():  # One value may be hidden from some of the queries only.
            return [*runs, Reference(self.program).exact]

    @functools.cached_property
    def nudged(self):
        randn, generator = self.program.load().randn, torch.Generator().manual_seed(0)

        def nudged_randn(*args, **kwargs):
            x = randn(*args, **kwargs)
            return x + x * self.eps * torch.randint(-1, 2, x.shape, generator=generator).to(x)

        return [self._run(randn=nudged_randn) for _ in range(_NUDGED_RUNS)]

    def fault(self, label, actual, may_skip_keys):
        """What is wrong with these values, or None."""
        fault = self._fault(label, actual, may_skip_keys)
        if fault and self.program.checkpoint is not None:
            others = self.undisturbed, self.undisturbed.uncheckpointed
            if not all(other._fault(label, actual, may_skip_keys) for other in others):
                return None
        if fault and "gradient" in label and "finfo" in "".join(self.program.body):
            # SDPA's kernel loses a row's sum beside a huge maximum, in float64 too.
            with sdpa_kernel(SDPBackend.MATH):
                return Reference(self.program)._fault(label, actual, may_skip_keys)
        return fault

    def _fault(self, label, actual, may_skip_keys):
        if torch.equal(actual, self.eager[label]) or (may_skip_keys and self.hides_nans):
            return None
        if "topk" in names_in(*self.program.body) and self.has_ties:
            return None
        actual, eager, exact = (
            t.detach().double() for t in (actual, self.eager[label], self.exact[label])
        )
        lost = eager.isfinite() & exact.isfinite() & ~actual.isfinite()
        if lost.any() and (lost := lost & self.by_definition[label].isfinite()).any():
            return f"{int(lost.sum())} values are not finite, and eager's are"
        # An overflow is a rounding too, so a value may follow either of the two.
        target = exact.where(exact.isfinite(), eager)
        gained = actual.isfinite() & ~target.isfinite()
        if gained.any():
            if not may_skip_keys:
                return f"{int(gained.sum())} values are finite, and eager's are not"
            # What was planted at a hidden key has no effect. A row with no finite score is zero.
            cleaned = (run[label].detach().double() * (actual != 0) for run in self.unpoisoned)
            targets = [target.where(~gained, each) for each in cleaned]
            finite = [each for each in targets if each[gained].isfinite().all()] or targets
            target = min(finite, key=lambda each: _largest(actual - each))
        error, size = _largest(actual - target), _largest(target)
        eager_error = _largest(eager - exact)
        if error <= 2 * eager_error + self.eps * size:
            return None
        noise = max(eager_error, *(_largest(run[label].detach() - exact) for run in self.nudged))
        # The inputs are of order 1, so terms of that order may have cancelled.
        floor = max(size, 8.0 if "gradient" in label or gained.any() else 1.0)
        if error <= 3 * noise + 2 * self.eps * floor:
            return None
        return f"error {error:.3g} in values up to {size:.3g}, and eager's is {noise:.3g}"
