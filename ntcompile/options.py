"""Split `torch.compile`'s mode and options into ours and Inductor's, and check both."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ntcompile._compat import inductor
from ntcompile.passes.options import Options
from ntcompile.passes.registry import SWITCHES
from ntcompile.pattern import Pattern
from ntcompile.patterns.user.rule import UserRule

_PREFIX = "ntops."


def _is_names(value: Any) -> bool:
    is_collection = isinstance(value, (list, tuple, set, frozenset))
    return is_collection and all(isinstance(name, str) for name in value)


def _is_patterns(value: Any) -> bool:
    is_sequence = isinstance(value, (list, tuple))
    return is_sequence and all(isinstance(p, Pattern) and p.name not in SWITCHES for p in value)


def _any_of(switches: Iterable[str]) -> str:
    return f"a list of any of {', '.join(sorted(switches))}"


# For each option: what it takes, a test of that, and its value in `Options`.
_VALID: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    "disable": (_any_of(SWITCHES), _is_names, lambda value: tuple(sorted(value))),
    "force": ("True or False", lambda value: isinstance(value, bool), bool),
    "verify": ("True or False", lambda value: isinstance(value, bool), bool),
    "dump": (
        "a folder's path",
        lambda value: isinstance(value, (str, os.PathLike)),
        os.path.abspath,
    ),
    "max_num_configs": ("a positive integer", lambda value: type(value) is int and value > 0, int),
    "unshared_writes": ("True or False", lambda value: isinstance(value, bool), bool),
    "patterns": (
        "a list of ntcompile.Pattern, with names that no built-in rule has",
        _is_patterns,
        lambda patterns: tuple(map(UserRule, patterns)),
    ),
}


def parse(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Our options, and the patches to Inductor's config."""
    ours, theirs = {}, {}
    for name, value in (options or {}).items():
        if not name.startswith(_PREFIX):
            theirs[name] = value
            continue
        field = name.removeprefix(_PREFIX)
        if field not in _VALID:
            valid = ", ".join(_PREFIX + field for field in _VALID)
            raise ValueError(f"unknown option {name!r}; ntcompile's options are {valid}")
        wanted, is_valid, convert = _VALID[field]
        if not is_valid(value):
            raise ValueError(f"option {name!r} takes {wanted}, not {value!r}")
        ours[field] = convert(value)
    switches = {*SWITCHES, *(user.pattern.name for user in ours.get("patterns", ()))}
    if unknown := [name for name in ours.get("disable", ()) if name not in switches]:
        raise ValueError(f"option 'ntops.disable' takes {_any_of(switches)}, not {unknown[0]!r}")

    patches = inductor.config_patches(mode, theirs)
    if ours.get("verify"):  # Comparing reads results back, which a CUDA graph cannot do.
        patches["triton.cudagraphs"] = False
    for field, name in (("tune", "max_autotune"), ("descent", "coordinate_descent_tuning")):
        ours[field] = bool(patches.get(name, getattr(inductor.config, name)))
    return Options(**ours), patches
