"""The graphs of a step that earlier processes compiled. Loading one needs no tracing."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ntcompile._compat import artifacts, guards
from ntcompile.generation.bound import Bound, Graph
from ntcompile.generation.portable import digest
from ntcompile.heap import seldom_collected
from ntcompile.lowerings import extern  # noqa: F401  (A saved graph calls its functions.)
from ntcompile.ops.devices import INTERPRETED
from ntcompile.progress import showing
from ntcompile.runtime import cache

_LOG = logging.getLogger("ntcompile")
# For one step of one shape of model. Each change to the model's code or adapters adds one.
_MAX_FILES = 16


class _Entry(NamedTuple):
    """A file. Its `graph` has the bytes of the compiled function for `run`."""

    graph: Graph
    reader: str
    facts: str
    settings: str


class _Candidate:
    def __init__(self, entry: _Entry, scope: dict[str, Any]) -> None:
        self.entry, self._read = entry, guards.load_reader(entry.reader, scope)
        self.graph: Graph | None = None
        # A digest is slow, so the last facts are kept, with whether they were the entry's.
        self._last: tuple[list[Any] | None, bool] = None, False

    def arguments_for(self, call: dict[str, Any]) -> list[Any] | None:
        """The graph's, if it serves this call."""
        try:
            facts, arguments = self._read(call)
            if facts != (last := self._last)[0]:
                self._last = last = facts, digest(facts) == self.entry.facts
        except Exception:  # This model lacks something that the traced one had.
            return None
        return arguments if last[1] else None


class SavedGraphs:
    """`key` picks a folder. What makes a graph right for a call is in the graph's own guards."""

    def __init__(
        self, key: Any, options: dict[str, Any], device: torch.device, scope: dict[str, Any]
    ) -> None:
        self._options = options
        self._key, self._scope = repr((key, artifacts.hardware(device), INTERPRETED)), scope
        self._candidates: list[_Candidate] = []
        self._seen: set[Path] = set()
        # The folder, and when it had last changed as it was listed.
        self._listed: tuple[Path, int] | None = None

    def _folder(self) -> Path:
        return cache.cache_path("steps", self._key)

    def _settings(self) -> str | None:
        with contextlib.suppress(TypeError, ValueError):
            return json.dumps([self._options, *artifacts.compiler_settings()], default=_as_data)
        return None

    def bind(self, call: dict[str, Any]) -> Bound | None:
        if artifacts.bypasses_backends():
            return None
        for candidate in self._all():
            if (arguments := candidate.arguments_for(call)) is not None and self._load(candidate):
                return Bound(candidate.graph, arguments)  # type: ignore[arg-type]
        return None

    def _all(self) -> Iterator[_Candidate]:
        """Those that were loaded, and then the others."""
        yield from sorted(self._candidates, key=lambda candidate: candidate.graph is None)
        folder = self._folder()
        if (listed := (folder, _time_of(folder))) == self._listed:
            return
        for path in _newest_first(folder):
            if path not in self._seen:
                self._seen.add(path)
                if (entry := cache.load(path)) and entry.settings == self._settings():
                    self._candidates.append(candidate := _Candidate(entry, self._scope))
                    yield candidate
        self._listed = listed

    def _load(self, candidate: _Candidate) -> bool:
        if candidate.graph is None:
            saved: Any = candidate.entry.graph
            try:
                with showing("loading a compiled graph"), seldom_collected():
                    run = artifacts.deserialise(saved.run)
            except Exception:
                _LOG.info("ntcompile could not load a saved graph.", exc_info=True)
                self._candidates = [other for other in self._candidates if other is not candidate]
                return False
            candidate.graph = dataclasses.replace(saved, run=run)
            candidate.graph.build_kernels_later()
        return True

    def save(self, bound: Bound, reader: str, call: dict[str, Any]) -> None:
        """`bound` is what Dynamo has just compiled for `call`."""
        facts, arguments = guards.load_reader(reader, self._scope)(call)
        if not _are_same(arguments, bound.arguments):
            raise guards.NotPortable("Dynamo makes some of its arguments")
        graph = dataclasses.replace(bound.graph, run=artifacts.serialise(bound.graph.run))  # type: ignore[arg-type]
        if (settings := self._settings()) is None:
            raise guards.NotPortable("its options hold code, such as a pattern or a custom pass")
        entry = _Entry(graph, reader, digest(facts), settings)
        path = self._folder() / digest(entry[1:])
        self._seen.add(path)  # Dynamo serves it in this process.
        cache.store(path, entry)
        for old in _newest_first(path.parent)[_MAX_FILES:]:
            old.unlink(missing_ok=True)


def _as_data(setting: Any) -> Any:
    """A function's code would not tell all that it does."""
    if isinstance(setting, (set, frozenset)):
        return sorted(setting, key=repr)
    if isinstance(setting, (type, torch.dtype, enum.Enum)):
        return repr(setting)
    raise TypeError(setting)


def _are_same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)


def _time_of(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # It was never made, or another process has just deleted it.
        return 0


def _newest_first(folder: Path) -> list[Path]:
    try:
        return sorted(folder.glob("[!.]*"), key=_time_of, reverse=True)
    except OSError:
        return []
