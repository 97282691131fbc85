"""Show on a terminal what a long wait is for."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_TICK_SECONDS = 0.5
# The text stands after the cursor and leaves it in place, so a streamer's half line is safe.
_SHOW, _ERASE = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8", "\x1b[K"

# What is under way, the innermost last.
_activities: list[str] = []


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """What ends within a tick is never shown."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    with contextlib.ExitStack() as stack:
        _activities.append(activity)
        stack.callback(_activities.remove, activity)
        if len(_activities) == 1:
            done = threading.Event()
            ticker = threading.Thread(target=_tick, args=[done], daemon=True)
            ticker.start()
            stack.callback(ticker.join)
            stack.callback(done.set)
        yield


def _tick(done: threading.Event) -> None:
    start, text = time.monotonic(), ""
    while not done.wait(_TICK_SECONDS):
        text = f"ntcompile: {_activities[-1]} ({time.monotonic() - start:.0f} s)"
        print(_SHOW.format(text), end="", file=sys.stderr, flush=True)
    if text:
        print(_ERASE, end="", file=sys.stderr, flush=True)
