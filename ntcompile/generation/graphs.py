"""A CUDA graph for each key, around any function that returns nothing."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch

from ntcompile.errors import FallbackWarning

Launch = Callable[[], None]
Recorder = Callable[[Launch], Launch]

_MAX_GRAPHS = 512


def recorder_for(device: torch.device) -> Recorder | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    from ntcompile._compat.cuda_graphs import Recorder  # Only a CUDA build has what it imports.

    return Recorder(device).record


def warn_unrecorded(reason: str) -> None:
    message = f"ntcompile launches each step from the host, with no CUDA graph, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)


class Graphs:
    """They share their scratch memory and leave nothing in it, so they replay in any order."""

    def __init__(self, device: torch.device) -> None:
        self._record = recorder_for(device)
        self._replays: OrderedDict[Hashable, Launch | None] = OrderedDict()

    @property
    def can_record(self) -> bool:
        return self._record is not None

    def clear(self) -> None:
        self._replays.clear()

    def replay(self, key: Hashable) -> bool:
        """Whether there was a graph for `key`."""
        if (replay := self._replays.get(key)) is not None:
            self._replays.move_to_end(key)
            replay()
        return replay is not None

    def run(self, key: Hashable, launch: Launch) -> None:
        """The second run is recorded. The first builds and tunes kernels, which no graph may."""
        if self._record is not None and self._replays.get(key, launch) is None:
            try:
                self._replays[key] = self._record(launch)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._record = None
                warn_unrecorded(f"recording one failed: {str(error).splitlines()[0]}")
        if not self.replay(key):
            launch()
            self._replays[key] = None
            if len(self._replays) > _MAX_GRAPHS:
                self._replays.popitem(last=False)
