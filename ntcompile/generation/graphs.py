"""A CUDA graph for each key, around any function that returns nothing."""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ntcompile.errors import FallbackWarning
from ntcompile.generation import ranks

Launch = Callable[[], None]
Recorder = Callable[[Launch], Launch]

_MAX_GRAPHS = 512


def recorder_for(device: torch.device) -> Recorder | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    if not ranks.have_nccl():
        warn_unrecorded("a CUDA graph can hold only NCCL's collectives")
        return None
    from ntcompile._compat.cuda_graphs import Recorder  # Only a CUDA build has what it imports.

    return Recorder(device).record


def warn_unrecorded(reason: str) -> None:
    message = f"ntcompile launches each step from the host, with no CUDA graph, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)


class _Entry(NamedTuple):
    """Its `number` is the same on every rank. With no `replay`, the key has been seen once."""

    number: int
    replay: Launch | None = None


class Graphs:
    """They share their scratch memory and leave nothing in it, so they replay in any order."""

    def __init__(self, device: torch.device) -> None:
        self._record = recorder_for(device)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._numbers = itertools.count()

    @property
    def can_record(self) -> bool:
        return self._record is not None

    def clear(self) -> None:
        self._entries.clear()

    def replay(self, key: Hashable) -> bool:
        """Whether there was a graph for `key`."""
        entry = self._entries.get(key)
        # NCCL needs all ranks to record together, though only one's tensors may have moved.
        if not ranks.are_same("a step's CUDA graph", entry and entry.number):
            self.clear()
        elif entry is not None and entry.replay is not None:
            self._entries.move_to_end(key)
            entry.replay()
            return True
        return False

    def run(self, key: Hashable, launch: Launch) -> None:
        """The second run is recorded. The first builds and tunes kernels, which no graph may."""
        if self.replay(key):
            return
        replay = self._recorded(launch) if key in self._entries else None
        (replay or launch)()
        self._entries[key] = _Entry(next(self._numbers), replay)
        self._entries.move_to_end(key)
        if len(self._entries) > _MAX_GRAPHS:
            self._entries.popitem(last=False)

    def _recorded(self, launch: Launch) -> Launch | None:
        ranks.note_graphs(self)
        try:
            return None if self._record is None else self._record(launch)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._record = None
            warn_unrecorded(f"recording one failed: {str(error).splitlines()[0]}")
            return None
