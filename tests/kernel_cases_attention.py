"""Calls of attention with wide heads, gates, norms of all kinds and latent caches."""

import dataclasses

from kernel_cases import attention, cached_attention, cases, paged_attention
from numerics import randn

from ntcompile.ops import Norm
from ntcompile.ops.attention.fused import FusedAttention, JointNorm, Latent


@cases(
    step={"queries": 1, "size": 512, "mask": "bool"},
    widest_step={"queries": 2, "size": 576, "value_size": 512, "upper": 0, "from_end": True},
    odd_step={"queries": 3, "size": 300, "sinks": True, "keep_statistics": True},
    prompt={"queries": 66, "size": 512, "keys": 70, "upper": 0},
    widest_prompt={"queries": 64, "size": 576, "keys": 20, "mask": "min"},
)
def wide_attention(dtype, keys=140, **options):
    return attention(dtype, keys=keys, **options)


@cases(
    merged={"queries": 1, "mask": "bool"},
    one_split={"queries": 3, "keys": 50, "sinks": True, "keep_statistics": True},
    for_each_head={"queries": 2, "width": 1, "softplus": True},
    prompt={"queries": 66, "keys": 70, "size": 16, "value_size": 272, "upper": 0},
)
def gated_attention(dtype, width=None, **options):
    call = attention(dtype, **options)
    sizes = call.allocate()[0].shape
    gate = randn(*sizes[:3], width or sizes[3], dtype=dtype, scale=10)
    return dataclasses.replace(call, gate=gate.expand(sizes))


def _norm(kind, width, dtype):
    return kind(weight=randn(width, dtype=dtype, scale=0.3), eps=0.01, offset=1.0)


@cases(
    joint={"table": 80},
    joint_several={"table": 40, "tokens": 3, "consecutive": True},
    to_halves={"table": 16, "rotated": 32, "interleaved": True, "to_halves": True},
)
def normed_attention(dtype, **options):
    return dataclasses.replace(
        cached_attention(dtype, **options),
        query_norm=_norm(JointNorm, 4 * 80, dtype),
        key_norm=_norm(JointNorm, 2 * 80, dtype),
        value_norm=Norm(eps=0.1),
    )


@cases(step={}, several={"tokens": 3})
def shared_attention(dtype, **options):
    call = cached_attention(dtype, table=80, normed=True, **options)
    return FusedAttention(**call.fields_of(FusedAttention))


@cases(
    one_row={"batch": 1, "page_size": 1, "rank": 512, "heads": 20},
    rows={"gated": True},
    many_heads={"page_size": 1, "rank": 512, "heads": 128, "tokens": 2},
    several={"tokens": 3, "heads": 5},
    chunk={"tokens": 66, "heads": 2, "gated": True},
)
def latent_attention(dtype, heads=16, rank=72, gated=False, **options):
    call = paged_attention(dtype, **options)
    batch, _, tokens, _ = call.query.shape
    weight = randn(heads, 24 + 40, rank, dtype=dtype, scale=rank**-0.5)
    is_unlisted = call.value[:, :1, :, :1] * 0
    return dataclasses.replace(
        call,
        query=randn(batch, heads, tokens, 80, dtype=dtype),
        key=call.key[:, :1],
        value=randn(*is_unlisted.shape[:3], rank, dtype=dtype) + is_unlisted,
        new_key=call.new_key[:, :1],
        new_value=randn(batch, 1, tokens, rank, dtype=dtype),
        value_norm=_norm(Norm, rank, dtype),
        latent=Latent(randn(batch, heads, tokens, 24, dtype=dtype), *weight.split([24, 40], 1)),
        gate=randn(batch, heads, tokens, 40, dtype=dtype) if gated else None,
        scale=0.1,
        interleaved=True,
        to_halves=True,
    )
