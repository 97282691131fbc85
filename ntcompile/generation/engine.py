"""Continuous batching: all callers share steps, and the host runs one step ahead."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import torch

from ntcompile.generation import ranks
from ntcompile.generation.cache.pages import Pages
from ntcompile.generation.cache.pools import past_of
from ntcompile.generation.cache.spec import pages_for
from ntcompile.generation.compiled import Backend
from ntcompile.generation.lora import Adapter, Layout
from ntcompile.generation.protocols import Interface
from ntcompile.generation.request import Cached, Request
from ntcompile.generation.rounds import Pace, Speculation
from ntcompile.generation.runner import Launched, Runner
from ntcompile.generation.scheduler import CacheFull, Limits, Scheduler
from ntcompile.generation.turns import Turns
from ntcompile.lowerings.arranging import power_of_two

# A prefix is kept between calls only with a checksum of the weights, which takes as long as a
# decode step. A shorter prompt is read again in not much more.
_LONG_PROMPT = 1024
_FULL_LIMITS, _LEAST_LIMITS = Limits(tokens=4096, rows=512), Limits(tokens=16, rows=1)


class Engine(Turns):
    """Its public methods are commands, for `post` and `call`. It does not keep its model alive."""

    def __init__(
        self,
        model: Any,
        interface: Interface,
        device: torch.device,
        backend: Backend | None,
        max_cached_tokens: int | None = None,
        speculation: Speculation | None = None,
        drafter_module: Any = None,
    ) -> None:
        super().__init__()
        self._model, self.interface, self.device = weakref.ref(model), interface, device
        self.backend, self.max_cached_tokens = backend, max_cached_tokens
        self.speculation = speculation
        self._drafter_module = (
            (lambda: None) if drafter_module is None else weakref.ref(drafter_module)
        )
        self.cache = interface.cache if speculation is None else speculation.cache
        self.has_states = bool(self.cache.states)
        rows = _FULL_LIMITS.rows if interface.is_packed else 1
        self.pace = None if speculation is None else Pace(speculation, rows)
        self.requests: dict[Request, None] = {}
        self.limits = _FULL_LIMITS
        self._weights: Hashable = None
        self._salt = b""
        self._retried: weakref.WeakSet[Request] = weakref.WeakSet()
        self._launched: Launched | None = None
        self._is_started = False

    def prepare(self, rows: int, state: Hashable, layout: Layout | None = None) -> bool:
        """Raise `Unsupported` now if the model does not compile. Tells whether its graph is new."""
        return self.runner.check(rows, state, layout)

    def fits(self, request: Request, length: int) -> bool:
        return self.scheduler.pages.fits_alone(request, length, self.limits.tokens)

    def add(self, requests: Sequence[Request]) -> None:
        salt = uuid.uuid4().bytes
        is_long = any(len(r.tokens) >= _LONG_PROMPT and not r.past_length for r in requests)
        shares_pages = self.interface.reads_prompts and not self.has_states
        if is_kept := is_long and shares_pages:
            weights = self.runner.model_identity(requests[0].layout)
            if ranks.anywhere(weights != self._weights):
                self._weights, self._salt = weights, salt
            salt = self._salt
        salts: dict[Adapter | None, bytes] = {None: salt}
        for adapter in filter(None, {request.adapter for request in requests}):
            self.runner.forget_adapter(adapter)
            salts[adapter] = salt + adapter.digest(self.device) if is_kept else uuid.uuid4().bytes
        for request in requests:
            request.salt, request.is_isolated = salts[request.adapter], not shares_pages
            if not self.interface.reads_prompts:
                request.max_chunk = 1
            self.requests[request] = None
            self.scheduler.add(request)

    def revise(self, request: Request, keep: int, tokens: Sequence[int], max_length: int) -> None:
        """Replace its tokens from `keep` on. A client that gives tokens also decides their end."""
        self._leave_rounds(request)
        if tokens:
            request.ends = ()
        request.tokens[keep:], request.max_length = tokens, max_length
        valid = min(keep, len(request.tokens) - 1)
        if self.has_states and request.cached > valid:  # It must read its text again.
            self.scheduler.remove(request)
        request.cached, request.drafted = min(request.cached, valid), min(request.drafted, valid)
        request.disown_steps()
        request.update()
        self.scheduler.add(request)

    def read_cache(self, request: Request, start: int, stop: int) -> Cached | None:
        """None if those tokens are not cached. They then are once the request has finished."""
        if (start, stop) == (0, request.past_length):
            return past_of(request)
        self._leave_rounds(request)
        if request.row is not None and request.cached >= stop:
            return self.runner.pools.read(request, start, stop)
        request.ends = ()
        self.revise(request, stop, (), stop + 1)
        return None

    def _leave_rounds(self, request: Request) -> None:
        if self.speculation is not None:
            self.speculation.leave(request)

    def notice_change(self, reason: str | None, adapters: dict[Request, Adapter | None]) -> None:
        """The model may have changed in mid-text. With a `reason`, beyond its tensors."""
        self._weights = None
        for request, adapter in adapters.items():
            request.adapter = adapter
        self.runner.forget_adapter()
        self.runner.forget_model()
        if reason is not None:
            self.runner.run_in_eager(reason)

    def release(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if self.requests.pop(request, False) is None:
                self.scheduler.remove(request)
        if not self.requests:
            self._rest()

    def join_streams(self) -> None:
        """No command: the caller's stream and the engine's each wait for the other."""
        if self.device.type == "cuda":
            theirs = torch.cuda.current_stream(self.device)
            if theirs != (ours := torch.cuda.default_stream(self.device)):
                ours.wait_stream(theirs)
                theirs.wait_stream(ours)

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # A later call may not be in it.
            stack.enter_context(torch.no_grad())
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.default_stream())
            if not self._is_started:
                self._recover()
            yield

    def _recover(self) -> None:
        """Give all memory back, and let every request read its tokens again."""
        self._is_started, self._launched = False, None
        vars(self).pop("scheduler", None)
        vars(self).pop("runner", None)
        vars(self).pop("_budget", None)
        drafting = self.speculation, self._drafter_module
        self.runner = Runner(self._model(), self.interface, self.device, self.backend, *drafting)
        pools = self.runner.pools
        self._budget = functools.cache(lambda: ranks.least(pools.affordable_bytes()))
        if (tokens := self.max_cached_tokens) is not None:
            fixed = (pages_for(tokens) + 1) * sum(self.cache.page_bytes)
            self._budget = functools.cache(lambda: fixed)
        pages = Pages(self.cache, self._budget, self.speculation.count if self.speculation else 0)
        limits = self.limits
        if self.has_states:
            most = ranks.least(pools.affordable_bytes()) // self.cache.state_bytes
            limits = limits._replace(rows=min(limits.rows, power_of_two(most // 2 + 1)))
        self.scheduler = Scheduler(pages, limits, self.interface, self.pace)
        for request in self.requests:
            request.evict()
            request.update()
            self.scheduler.add(request)
        self._is_started = True

    def _rest(self) -> None:
        self._launched = None
        self._budget.cache_clear()
        if self.pace is not None:
            self.pace.reset()
        self.runner.forget_model()
        self.runner.forget_adapter()
        self.runner.is_eager = self.backend is None
        if self.limits != _FULL_LIMITS:  # Memory ran out, so somebody else needs it.
            self.limits = _FULL_LIMITS
            self._recover()

    def _advance(self) -> None:
        """Launch a step, and then take the tokens of the one before it."""
        earlier = self._launched
        try:
            step = self.scheduler.schedule(may_preempt=earlier is None)
            sizes = self.scheduler.pages.capacities, self.scheduler.num_rows
            with ranks.sharing_memory_errors():
                self._launched = None if step is None else self.runner.launch(step, *sizes)
                texts = ranks.settle(list(self.runner.tokens_of(earlier)) if earlier else [])
        except torch.OutOfMemoryError as error:
            self._make_do(error.with_traceback(None))
        else:
            for request in step.sampled if step else ():
                if request.cached < len(request.tokens):  # Its next token is known already.
                    request.disown_steps()
            if earlier is not None:
                self._collect(earlier, *texts)
            return
        self._recover()

    def _make_do(self, error: torch.OutOfMemoryError) -> None:
        """Try smaller steps in a fresh cache. A request fails only if that has not helped it."""
        if isinstance(error, CacheFull):
            if error.request in self._retried:
                error.request.fail(error)
            self._retried.add(error.request)
        elif self.limits == _LEAST_LIMITS:
            next(r for r in self.requests if not r.is_finished).fail(error)
        halves = (max(limit // 2, least) for limit, least in zip(self.limits, _LEAST_LIMITS))
        self.limits = Limits(*halves)

    def _collect(
        self, launched: Launched, texts: list[list[int]], disputed: Container[int]
    ) -> None:
        step, counts = launched.step, []
        for place, (request, tokens) in enumerate(zip(step.sampled, texts)):
            if request.revision != launched.revisions[place]:
                continue
            request.in_flight -= 1
            if request.is_finished:  # This step ran past its end, and changed no state.
                continue
            if launched.logits is not None and request.keeps_logits:
                request.logits = launched.logits[place]
            request.cached += len(tokens) - 1
            counts.append(len(tokens))
            self._append(request, tokens)
            if place in disputed:  # Some rank's device has gone on from another token.
                self.scheduler.preempt(request)
        if step.is_round and counts and self.pace is not None:
            self.pace.note_round(len(counts), sum(counts))

    def _append(self, request: Request, tokens: list[int]) -> None:
        for token in tokens:
            had_company = self.interface.pads_prompts or not request.is_isolated
            if token < 0 and had_company and not request.had_nan:
                # Hidden values are multiplied by zero, so the NaN may not be its own.
                request.is_isolated = request.had_nan = True
                self.scheduler.pages.forget_prefixes()
                return self.scheduler.preempt(request)
            if token < 0 and request.sampling.temperature:
                request.fail(RuntimeError("no token can be drawn: the scores are not finite"))
            else:
                request.append(token if token >= 0 else ~token)
            if request.is_finished:
                request.cached = min(request.cached, len(request.tokens) - 1)
                return self.scheduler.remove(request) if request.revisable_from is None else None
