"""Keep the ranks of a sharded model in step.

Every rank runs the whole engine, and must launch the same steps. So whatever could differ between
ranks passes through a function of this module, which gives all of them one answer. All ranks call
these functions in the same order. Outside `working_with`, this process is the only rank.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ntcompile.errors import Unsupported
from ntcompile.generation.link import Cause, Failure, Link
from ntcompile.generation.request import Request

T = TypeVar("T")

_COLLECTIVE = "a collective: "


class _Team:
    """What a process group keeps from call to call."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.members = dist.get_process_group_ranks(group)
        self.link, self.is_broken = Link.over(group, device), False
        # What the ranks call each thing that they made together.
        self.names: weakref.WeakKeyDictionary[Any, uuid.UUID] = weakref.WeakKeyDictionary()
        # Whether they are within `deciding`, and why a rank has refused there.
        self.is_deciding, self.refusal = False, ""

    def meet(self, topic: str, value: Any) -> list[Any]:
        if self.refusal:
            raise Unsupported(self.refusal)
        topics, histories, values = zip(*self.link.gather((topic, self.link.history, value)))
        refusals = {rank: str(v) for rank, v in enumerate(values) if isinstance(v, Unsupported)}
        if refusals and not any(topic.startswith(_COLLECTIVE) for topic in topics):
            rank, self.refusal = min(refusals.items())
            if list(refusals.values()) != [self.refusal] * len(values):
                self.names.clear()  # The others have gone further.
                self.refusal += f" (on rank {rank})"
            raise Unsupported(self.refusal)
        if refusals:
            self._fail(
                "rank {} stopped where the others went on: {}".format(*min(refusals.items()))
            )
        elif len(set(topics)) > 1:
            self._fail(f"the ranks are out of step, at: {'; '.join(topics)}")
        elif len(set(histories)) > 1:
            self._fail("the ranks have run different collectives")
        return list(values)

    def _fail(self, message: str) -> None:
        self.link.fail(Failure(message))
        self.link.check()

    def report(self, error: BaseException, cause: Cause = Cause.ERROR) -> None:
        self.link.fail(Failure(f"rank {self.link.rank} failed with {error!r}", cause))

    def close(self) -> None:
        self.link.close()


class _Current(threading.local):
    team: _Team | None = None


_current = _Current()
_TEAMS: weakref.WeakKeyDictionary[Any, _Team] = weakref.WeakKeyDictionary()
# Threads would share steps in another way on each rank.
_ONE_CALL = threading.RLock()


def _team_for(group: Any, device: torch.device) -> _Team:
    if (team := _TEAMS.get(group)) is None:
        team = _TEAMS[group] = _Team(group, device)
        weakref.finalize(group, team.close)  # Also at exit.
    elif team.is_broken:
        team.names.clear()
        team.link, team.is_broken = Link.over(group, device), False
    return team


@contextlib.contextmanager
def _as_current(team: _Team | None) -> Iterator[None]:
    outer, _current.team = _current.team, team
    try:
        yield
    finally:
        _current.team = outer


def alone() -> contextlib.AbstractContextManager[None]:
    """A callback of a sharded model may generate with another model."""
    return _as_current(None)


@contextlib.contextmanager
def working_with(group: Any, device: torch.device) -> Iterator[None]:
    """Around one call. It returns on every rank, or raises on every rank."""
    with _ONE_CALL, _as_current(team := _team_for(group, device)):
        try:
            with reporting(), _drawing_alike(device):
                yield
                if device.type == "cuda":  # A step that ran ahead needs every rank.
                    torch.cuda.default_stream(device).synchronize()
                team.meet("the end of a call", None)
        except BaseException:
            team.close()
            team.is_broken = not _has_failed(team, Cause.EXIT)
            raise


def _has_failed(team: _Team, cause: Cause) -> bool:
    return team.link.failure is not None and team.link.failure.cause is cause


@contextlib.contextmanager
def _drawing_alike(device: torch.device) -> Iterator[None]:
    """With rank zero's generator, so that transformers' loop too gives all ranks one text."""
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    own = generator.get_state()
    common = torch.from_numpy(first(own.numpy()))
    generator.set_state(common)
    try:
        yield
    finally:
        if not torch.equal(own, common):
            generator.set_state(own)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """The others hear of an error here at once."""
    try:
        yield
    except BaseException as error:
        if _current.team is not None:
            _current.team.report(error)
        raise


@contextlib.contextmanager
def deciding() -> Iterator[None]:
    """`Unsupported` leaves this on every rank or on none.

    A rank may refuse at any point, so the others meet it before each collective.
    """
    if (team := _current.team) is None or team.is_deciding:
        yield
        return
    refusal, team.is_deciding = None, True
    try:
        try:
            yield
        except Unsupported as reason:
            refusal = Unsupported(str(reason))
        team.meet("a decision to serve", refusal)
    finally:
        team.is_deciding, team.refusal = False, ""


@contextlib.contextmanager
def sharing_memory_errors() -> Iterator[None]:
    """If this ends with a meeting, then `OutOfMemoryError` leaves it on every rank or on none."""
    try:
        yield
    except Exception as error:
        if (team := _current.team) is None:
            raise
        if isinstance(error, torch.OutOfMemoryError):
            team.report(error, Cause.MEMORY)
        if not _has_failed(team, Cause.MEMORY):
            raise
        failed, team.link = team.link, team.link.successor()  # Its collectives were cut short.
        failed.check()


def includes(group: Any) -> bool:
    """Whether this call is made by the ranks of `group`."""
    team = _current.team
    return team is not None and team.members == dist.get_process_group_ranks(group)


def have_nccl() -> bool:
    """Or no collectives at all."""
    return _current.team is None or _current.team.link.has_nccl


def note_graphs(graphs: Any) -> None:
    """They are cleared when the ranks part."""
    if _current.team is not None:
        _current.team.link.graphs.add(graphs)


def gather(topic: str, value: T) -> list[T]:
    return [value] if _current.team is None else _current.team.meet(topic, value)


def meet() -> None:
    gather("a barrier", None)


def first(value: T) -> T:
    return gather("rank zero's choice", value)[0]


def anywhere(condition: object) -> bool:
    return any(gather("a condition", bool(condition)))


def everywhere(condition: object) -> bool:
    return not anywhere(not condition)


def are_same(topic: str, value: Any) -> bool:
    values = gather(topic, value)
    return values.count(value) == len(values)


def least(amount: int) -> int:
    """An engine also asks for this as it cleans up after a failure."""
    if _current.team is not None and _current.team.link.failure is not None:
        return amount
    return min(gather("an amount of memory", amount))


def require_same(values: dict[str, Any]) -> None:
    ours, *others = gather("the arguments of a call", values)
    for rank, theirs in enumerate(others, 1):
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise ValueError(
                f"ranks 0 and {rank} differ in {', '.join(names)}. Every rank of a sharded model "
                "must make the same calls in the same order, which threads do not keep"
            )


def require_same_requests(requests: Sequence[Request]) -> None:
    """They also depend on the caches that were passed, and on the model's generation config."""
    if _current.team is not None:
        lengths = [(len(r.tokens), r.past_length, r.max_length) for r in requests]
        settings = [(sorted(r.ends), r.sampling.temperature) for r in requests]
        require_same({"the lengths of their texts": lengths, "their settings": settings})


def made_together(thing: T) -> T:
    if _current.team is not None:
        _current.team.names[thing] = first(uuid.uuid4())
    return thing


def if_shared(thing: T | None) -> T | None:
    """`thing`, if every rank has the one that they `made_together` since their last failure."""
    if (team := _current.team) is None:
        return thing
    name = None if thing is None else team.names.get(thing)
    return thing if are_same("what is kept between calls", name) and name else None


def settle(texts: list[list[int]]) -> tuple[list[list[int]], Collection[int]]:
    """Each text's new tokens for all ranks, and the places of those that some had otherwise."""
    by_rank = gather("the tokens of a step", texts)
    if by_rank.count(texts) == len(by_rank):
        return texts, ()
    versions = list(zip(*by_rank))
    disputed = {place for place, own in enumerate(versions) if own.count(own[0]) < len(own)}
    return list(map(_up_to_a_dispute, versions)), disputed


def _up_to_a_dispute(versions: Sequence[list[int]]) -> list[int]:
    """Rank zero has the last word. After that token, the ranks have read different drafts."""
    tokens = []
    for choices in zip(*versions):
        tokens.append(choices[0])
        if len(set(choices)) > 1:
            break
    return tokens


def _link_for(site: str, x: Tensor) -> tuple[Link, str]:
    if (team := _current.team) is None:
        raise RuntimeError("a sharded model's step runs only within a call of ntcompile.generate")
    label = f"{site} of {x.dtype} {list(x.shape)}"
    if team.is_deciding:
        team.meet(_COLLECTIVE + label, None)
    return team.link, label


@torch.library.custom_op("ntcompile::all_reduce_", mutates_args=("x",))
def all_reduce_(x: Tensor, site: str) -> None:
    """Sum `x` over the ranks. `site` tells it from other sums of its shape."""
    link, label = _link_for(site, x)
    link.all_reduce(dense := x.contiguous(), label)
    if dense is not x:
        x.copy_(dense)


@torch.library.custom_op("ntcompile::all_gather", mutates_args=())
def all_gather(x: Tensor, ranks: int, site: str) -> Tensor:
    """Each rank's `x`, stacked."""
    link, label = _link_for(site, x)
    return link.all_gather(x.contiguous(), label)


@all_gather.register_fake
def _(x: Tensor, ranks: int, site: str) -> Tensor:
    return x.new_empty(ranks, *x.shape)
