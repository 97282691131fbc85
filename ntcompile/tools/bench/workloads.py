"""What a contender is timed on. A workload keeps its state in the process that runs it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ntcompile._compat.tools import compile_backward_with_forward, compile_on_any_device
from ntcompile.dependencies import require_module
from ntcompile.generation import generate
from ntcompile.tools.bench.routing import grouped_experts

# The arguments of `torch.compile`, or None for eager.
Compile = dict[str, Any] | None
Arguments = tuple[list[Any], dict[str, Any]]

_CHUNK = 4096
_CHECKED_COLUMNS = 2048


def _sample(values: Tensor) -> Tensor:
    return values[..., :: max(values.shape[-1] // _CHECKED_COLUMNS, 1)].float().clone()


def _tokens(model: Any, *shape: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, shape, generator=generator).to(model.device)


def _read_prompt(model: Any, prompt: Tensor, cache: Any) -> Tensor:
    """In chunks, so that a long prompt or a large batch fits in any precision."""
    from ntcompile._compat.transformers import cache_argument  # transformers is optional.

    with grouped_experts(model):
        for chunk in prompt.split(max(_CHUNK // len(prompt), 1), 1):
            logits = model(chunk, **cache_argument(model, cache), logits_to_keep=1).logits
    return logits


class Workload:
    trains: ClassVar[bool] = False
    # How many turns a contender takes, unless it is slow.
    turns: ClassVar[int] = 7
    # How many steps may follow one `rewind`.
    max_steps: ClassVar[int] = 32
    # How many runs of the thing that is measured one step holds.
    repeats: ClassVar[int] = 1

    def setup(self, model: Any, compile: Compile) -> None:
        self.model = model
        self.call = model if compile is None else torch.compile(model, **compile)

    def rewind(self) -> None:
        """Return to the state before the first step."""

    def begin_turn(self) -> None:
        """Get ready for `max_steps` timed steps."""
        self.rewind()

    def arguments(self) -> Arguments:
        """Those of the model's next call."""
        raise NotImplementedError

    def has_fixed_calls(self) -> bool:
        """Whether every contender and the reference give the model the same rows in each call."""
        return False

    def tokens_made(self) -> int | None:
        """By one run, where it generates text."""
        return None

    def step(self) -> Any:
        args, kwargs = self.arguments()
        return self.call(*args, **kwargs).logits

    def outputs(self) -> list[Tensor]:
        """The values to check, from a rewound state."""
        return [_sample(self.step())]

    def reference(self) -> list[Tensor]:
        """`outputs`, for an eager model in a wider dtype."""
        return self.outputs()

    def bytes_moved(self) -> int | None:
        """The least that one run must read and write, where that bounds its speed."""
        return None


@dataclasses.dataclass
class Decode(Workload):
    batch: int = 1
    filled: int = 1024
    # The size of a static cache, or None for one that grows.
    slots: int | None = 2048
    checked_steps: int = 200
    new_tokens: int = 1
    # A batch size that the compiled model has served before, which makes the batch symbolic.
    earlier_batch: int | None = None

    def setup(self, model: Any, compile: Compile) -> None:
        super().setup(model, compile)
        if self.earlier_batch is not None:
            earlier = dataclasses.replace(self, batch=self.earlier_batch, earlier_batch=None)
            earlier.setup(model, None)
            earlier.call = self.call
            earlier.rewind()
            earlier.step()
        self.prompt = _tokens(model, self.batch, self.filled)
        steps = max(self.checked_steps, self.max_steps + 1)
        self.tokens = _tokens(model, steps, self.batch, self.new_tokens)
        self.cache: Any = None

    def rewind(self) -> None:
        transformers = require_module("transformers", extra="models")
        from ntcompile._compat.transformers import cache_argument

        if self.slots is None:
            self.cache = transformers.DynamicCache(config=self.model.config)
        elif self.cache is None:
            self.cache = transformers.StaticCache(self.model.config, max_cache_len=self.slots)
        else:
            self.cache.reset()
        _read_prompt(self.model, self.prompt, self.cache)
        self.cache_argument = cache_argument(self.model, self.cache)
        self._queue_tokens()

    def begin_turn(self) -> None:
        if self.slots is None:  # It grows on, so that each step has a new length, as in real use.
            self._queue_tokens()
        else:
            self.rewind()

    def has_fixed_calls(self) -> bool:
        return True

    def _queue_tokens(self) -> None:
        self.pending = iter([token.clone() for token in self.tokens])

    def arguments(self) -> Arguments:
        return [next(self.pending)], self.cache_argument

    def outputs(self) -> list[Tensor]:
        return [torch.stack([_sample(self.step()) for _ in range(self.checked_steps)])]

    def bytes_moved(self) -> int:
        """The weights, less an embedding table that is only looked up."""
        table = self.model.get_input_embeddings().weight
        looked_up = 0 if table is self.model.get_output_embeddings().weight else table.nbytes
        stored = self.model.state_dict(keep_vars=True).values()  # Codes may be buffers.
        return sum({id(weight): weight.nbytes for weight in stored}.values()) - looked_up


@dataclasses.dataclass
class Prefill(Workload):
    batch: int = 1
    length: int = 2048
    # Row `i` has `i * padding` tokens of padding on its left.
    padding: int = 0
    use_cache: bool = False

    def setup(self, model: Any, compile: Compile) -> None:
        super().setup(model, compile)
        self.prompt = _tokens(model, self.batch, self.length)
        self.extras = {}
        if self.padding:
            mask = torch.arange(self.length) >= self.padding * torch.arange(self.batch)[:, None]
            self.extras["attention_mask"] = mask.long().to(model.device)

    def arguments(self) -> Arguments:
        return [self.prompt], {"use_cache": self.use_cache, "logits_to_keep": 1, **self.extras}

    def has_fixed_calls(self) -> bool:
        return bool(self.padding) or self.length <= _CHUNK

    def reference(self) -> list[Tensor]:
        if self.has_fixed_calls():
            return self.outputs()
        cache = require_module("transformers").DynamicCache(config=self.model.config)
        return [_sample(_read_prompt(self.model, self.prompt, cache))]


class _Discard:
    """A streamer."""

    def put(self, tokens: Tensor) -> None:
        tokens.tolist()

    def end(self) -> None:
        pass


@dataclasses.dataclass
class Generate(Workload):
    """Through transformers' loop, or through ours if the contender has a `loop` of arguments."""

    max_steps = 1

    batch: int = 1
    length: int = 128
    new_tokens: int = 128

    def setup(self, model: Any, compile: Compile) -> None:
        self.tokens = _tokens(model, self.batch, self.length + self.new_tokens)
        self.generate = model.generate
        # The text has an end token to look for, and its full length all the same.
        self.options: dict[str, Any] = {"do_sample": False, "eos_token_id": 2, "pad_token_id": 2}
        self.options |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), self.new_tokens)
        if compile is None:
            self.options |= {"cache_implementation": "static", "disable_compile": True}
            return
        compile = {"mode": None, **compile}
        loop = compile.pop("loop", None)
        config = require_module("transformers").CompileConfig(**compile)
        self.options["compile_config"] = config
        if loop is None:
            compile_on_any_device(config)
            self.options["cache_implementation"] = "static"
        else:
            self.generate = functools.partial(generate, model)
            self.options |= loop | {"streamer": _Discard() if loop.get("streamer") else None}

    def step(self, **extras: Any) -> Tensor:
        prompt = self.tokens[:, : self.length]
        return self.generate(
            prompt, attention_mask=torch.ones_like(prompt), **self.options | extras
        )

    def tokens_made(self) -> int:
        return self.batch * self.new_tokens

    def _scores_along(self, text: Tensor, keep: Any, **extras: Any) -> Tensor:
        """`keep(scores, token)` of each step, while a processor leads the host's choice."""
        kept = []

        def lead(tokens: Tensor, scores: Tensor) -> Tensor:
            chosen = text[:, tokens.shape[1], None]
            kept.append(keep(scores, chosen))
            return torch.full_like(scores, -math.inf).scatter(1, chosen, 0.0)

        self.step(logits_processor=[lead], **extras)
        return torch.stack(kept)

    def outputs(self) -> list[Tensor]:
        """Every contender is led along the same tokens, so that a near tie cannot part them.

        That takes the host's path, so the tokens of the timed path are held to those same scores.
        """

        def better(scores: Tensor, chosen: Tensor) -> Tensor:
            margin = torch.finfo(torch.bfloat16).eps * scores.amax(-1, keepdim=True).abs()
            return (scores > scores.gather(1, chosen) + margin).sum(-1)

        if self._scores_along(self.step(), better).max() >= self.options.get("top_k", 1):
            raise AssertionError("the timed call chose a token that its own scores rule out")
        unbanned = {"eos_token_id": None, "min_new_tokens": None}
        return [self._scores_along(self.tokens, lambda scores, _: _sample(scores), **unbanned)]


@dataclasses.dataclass
class Train(Workload):
    """A forward and a backward pass. With `loss_alone`, the compiled call returns no logits."""

    trains = True

    batch: int = 4
    length: int = 2048
    loss_alone: bool = False

    @staticmethod
    def loss_of(model: Any, tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    def setup(self, model: Any, compile: Compile) -> None:
        # Or every contender holds its activations at once, while its backward compiles.
        compile_backward_with_forward()
        super().setup(model.train(), compile)
        self.tokens = _tokens(model, self.batch, self.length)
        self.loss = functools.partial(self.loss_of, self.call)
        if self.loss_alone and compile is not None:
            self.loss = functools.partial(torch.compile(self.loss_of, **compile), model)

    def step(self) -> None:
        self.model.zero_grad()
        self.loss(self.tokens).backward()

    def outputs(self) -> list[Tensor]:
        self.step()
        return self._gradients()

    def reference(self) -> list[Tensor]:
        for row in self.tokens.split(1):  # One at a time, to fit in float32.
            (self.loss_of(self.model, row) / self.batch).backward()
        return self._gradients()

    def _gradients(self) -> list[Tensor]:
        """Each is judged on its own, or the largest would hide the errors of the others."""
        samples = [_sample(weight.grad.flatten()) for weight in self.model.parameters()]
        # Views of one tensor, since each storage that goes to another process takes an open file.
        return list(torch.cat(samples).cpu().split([len(sample) for sample in samples]))
