"""Calls of the convolution and the recurrences."""

import dataclasses
import functools

import torch
from numerics import DEVICE, randn

from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.ops.recurrent.conv import CausalConv, CausalConvInPlace, Filter
from ntcompile.ops.recurrent.gates import ONE, Formula, Gates, number, product
from ntcompile.ops.recurrent.recurrence import (
    FilteredRecurrenceInPlace,
    GatedNorm,
    Recurrence,
    RecurrenceInPlace,
)
from ntcompile.ops.recurrent.rows import Rows

_SILU = Activate("silu")


def _rows(kind, batch):
    """Moved rows each take the place of the one before."""
    read = torch.arange(batch, 0, -1, device=DEVICE)
    moved = Rows(read.int(), read - 2)
    return {"whole": Rows(), "same": Rows(read), "moved": moved}[kind]


def _pool(kind, batch, *shape, dtype=torch.float32):
    return randn(batch + 2 * (kind in ("same", "moved")), *shape, dtype=dtype)


def conv(dtype, tokens=1, batch=2, channels=40, width=4, past=4, rows=None, is_gated=False):
    x, factor, gate = randn(batch, tokens, 3 * channels, dtype=dtype).chunk(3, -1)
    weight, bias = randn(channels, width, dtype=dtype), randn(channels, dtype=dtype)
    fields = {"x": x, "dtype": dtype, "order": [0, 1, 2]}
    if is_gated:
        fields |= {"factor": factor, "gate": gate, "filter": Filter(weight=weight, kept=past)}
    else:
        fields["filter"] = Filter(weight=weight, bias=bias, activation=_SILU, kept=past)
    fields["state"] = _pool(rows, batch, channels, past, dtype=dtype) if past else None
    return CausalConvInPlace(**fields, rows=_rows(rows, batch)) if rows else CausalConv(**fields)


def _gates(is_delta, dtype, batch, tokens, heads, key_size):
    """As Qwen3.5 and Mamba2 compute them."""
    step, rate, bias, log_speed = (Formula("input", name) for name in ("a", "b", "bias", "speed"))
    inputs = {name: randn(batch, tokens, heads, dtype=dtype) for name in "ab"}
    inputs |= {"bias": randn(heads, dtype=dtype) - 2, "speed": randn(heads)}
    step = Formula("log1p", Formula("exp", Formula("add", step, bias)))
    decay = Formula("exp", product(number(-1), Formula("exp", log_speed), step))
    if not is_delta:
        formulas = {"decay": decay, "write": step, "read": ONE, "skip": bias}
        return Gates.of(formulas, inputs.__getitem__)
    query, key = (
        Formula("rsqrt", Formula("add", Formula("squares", name), number(1e-6)))
        for name in ("query", "key")
    )
    write = product(Formula("sigmoid", rate), key)
    formulas = {"decay": decay, "write": write, "erase": product(write, key, decay)}
    return Gates.of(formulas | {"read": product(query, number(key_size**-0.5))}, inputs.__getitem__)


def recurrence(
    dtype, is_delta=True, tokens=1, batch=2, heads=(2, 4), sizes=(24, 20), has_state=True,
    rows=None, is_filtered=False, norm_heads=0, is_rounded=False,
):  # fmt: skip
    (key_heads, heads), (key_size, value_size) = heads, sizes
    keys, values = key_heads * key_size, heads * value_size
    x = randn(batch, tokens, values + 2 * keys, dtype=dtype)
    value, key, query = x.split([values, keys, keys], -1)
    matrix = (key_size, value_size) if is_delta else (value_size, key_size)
    call = Recurrence(
        query=query.unflatten(2, (key_heads, -1)),
        key=key.unflatten(2, (key_heads, -1)),
        value=value.unflatten(2, (heads, -1)),
        gates=_gates(is_delta, dtype, batch, tokens, heads, key_size),
        state=_pool(rows, batch, heads, *matrix) if has_state else None,
        transposed=not is_delta,
        is_rounded=is_rounded,
        dtype=dtype if is_delta else torch.float32,
        state_dtype=torch.float32 if has_state else None,
        order=[0, 1, 2, 3],
    )
    if norm_heads:
        width = norm_heads * value_size
        call.norm = GatedNorm(
            width=width,
            eps=1e-5,
            weight=randn(*(() if is_delta else (values // width,)), width, dtype=dtype),
            gate=randn(batch, tokens, values // width, width, dtype=dtype),
            activation=_SILU,
            gates_first=not is_delta,
            dtype=dtype,
        )
    if is_filtered:
        filtered = conv(dtype, channels=x.shape[2])
        call = dataclasses.replace(call, filter=filtered.filter, starts=(values + keys, values, 0))
        call.conv_state = _pool(rows, batch, x.shape[2], 4, dtype=dtype)
        call.arrivals = torch.zeros(batch, heads, dtype=torch.int32, device=DEVICE)
    if rows is None:
        return call
    in_place = FilteredRecurrenceInPlace if is_filtered else RecurrenceInPlace
    return in_place(**call.fields_of(Recurrence), rows=_rows(rows, batch))


_LAYER = {"is_filtered": True, "norm_heads": 1}
_SCAN = {"is_delta": False}
_WIDE_KEYS = {"tokens": 128, "batch": 1, "heads": (1, 1), "sizes": (256, 64)}
_VARIANTS = {
    conv: {
        "step": {"rows": "same"},
        "gated": {"tokens": 2, "width": 3, "past": 3, "rows": "moved", "is_gated": True},
        "long": {"tokens": 70, "past": 3},
        "first": {"tokens": 70, "past": 0},
    },
    recurrence: {
        "delta_step": {},
        "delta_layer": _LAYER | {"rows": "same"},
        "delta_drafts": _LAYER | {"tokens": 3, "heads": (1, 2), "rows": "moved"},
        "delta_chunks": {"tokens": 70, "batch": 1, "rows": "whole"},
        "delta_prompt": {"tokens": 70, "heads": (1, 1), "has_state": False, "norm_heads": 1},
        "scan_usual_keys": _WIDE_KEYS | _SCAN | {"sizes": (128, 64)},
        "delta_wide_keys": _WIDE_KEYS,
        "scan_wide_keys": _WIDE_KEYS | _SCAN,
        "scan_layer": _SCAN | _LAYER | {"norm_heads": 4},
        "scan_wide_norm": _SCAN | {"batch": 1, "heads": (1, 3), "sizes": (8, 400), "norm_heads": 3},
        "scan_chunks": _SCAN | {"tokens": 70, "heads": (1, 2), "rows": "moved"},
    },
}
CASES = {
    f"{make.__name__}-{name}": functools.partial(make, **settings)
    for make, variants in _VARIANTS.items()
    for name, settings in variants.items()
}
