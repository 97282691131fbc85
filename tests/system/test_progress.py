"""A terminal shows what a long wait is for."""

import io
import re
import sys
import time

import pytest
import torch

from ntcompile import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def wait_for(text, stream):
    deadline = time.monotonic() + 60
    while text not in stream.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)


def test_the_innermost_activity_is_shown_and_then_erased(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(KeyboardInterrupt), progress.showing("tracing"):
        with progress.showing("building"):
            wait_for("ntcompile: building", terminal)
        wait_for("ntcompile: tracing", terminal)
        raise KeyboardInterrupt
    assert terminal.getvalue().endswith("\x1b8\x1b[K") and not progress._activities


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_only_a_terminal_shows_a_compile(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", written := stream())
    torch.compile(torch.nn.RMSNorm(24).requires_grad_(False), backend="ntops")(torch.ones(2, 24))
    shown = re.search(r"ntcompile: compiling a graph \(\d+ s\)", written.getvalue())
    assert bool(shown) == (stream is Terminal)
