"""Attention over a latent cache.

Few queries never expand the cache. Since `q @ (latent @ W.T).T` is `(q @ W) @ latent.T`, the key
weight moves to the queries. The heads then attend to the latent itself, and the value weight is
applied to what each has summed. Eager has neither of the two results between, whose terms may
cancel, so they stay in float32. With many queries, expanding the cache is the smaller job.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ntcompile.lowerings.attention.head_matmul import head_matmul
from ntcompile.lowerings.attention.split_kv import lower_few_queries
from ntcompile.ops import Attention
from ntcompile.ops.attention.attention import gather_pages
from ntcompile.ops.attention.fused import FusedAttention, Latent
from ntcompile.runtime import Candidates, DeviceInfo, Steps, TorchCall


def lower_absorbed(
    gpu: DeviceInfo, call: FusedAttention[Tensor], latent: Latent[Tensor], outputs: list[Tensor]
) -> Candidates:
    sizes = *call.query.shape[:3], call.value.shape[3]
    queries, sums = (call.query.new_empty(sizes, dtype=torch.float32) for _ in range(2))
    absorb = head_matmul(gpu, "absorb", queries, latent.query, latent.key_weight)
    project = head_matmul(
        gpu, "project", outputs[0], sums, latent.value_weight.mT, call.gate, call.softplus
    )
    inner = replace(call, latent=None, gate=None)
    for steps in lower_few_queries(gpu, inner, [sums], value_query=queries):
        yield [absorb, *steps, project]  # type: ignore[misc]


def _gather(output: Tensor, pool: Tensor, page_table: Tensor) -> None:
    output.copy_(gather_pages(pool, page_table, output.shape[2]))


def _expand(output: Tensor, latent: Tensor, weight: Tensor) -> None:
    """cuBLAS writes each head's columns where they belong."""
    rows = latent.flatten(0, 2).expand(len(weight), -1, -1)
    torch.bmm(rows, weight.mT, out=output.transpose(0, 1).flatten(1, 2))


def _join(output: Tensor, *parts: Tensor) -> None:
    torch.cat(parts, -1, out=output)


def expand(call: FusedAttention[Tensor], latent: Latent[Tensor]) -> tuple[Steps, Attention[Tensor]]:
    """The steps that write out each head's keys and values, and the attention to those."""
    batch, heads, queries, shared_size = call.query.shape
    own_size, steps, caches = latent.query.shape[3], [], [call.key, call.value]
    if call.page_table is not None:
        pools, caches = caches, [c.new_empty((batch, 1, call.num_keys, c.shape[3])) for c in caches]
        steps += [TorchCall(_gather, (*pair, call.page_table)) for pair in zip(caches, pools)]
    query = call.query.new_empty((batch, heads, queries, own_size + shared_size))
    key, value = (
        query.new_empty((batch, call.num_keys, heads, size)).transpose(1, 2)
        for size in (query.shape[3], call.output_size)
    )
    steps += [
        TorchCall(_join, (query, latent.query, call.query)),
        TorchCall(_expand, (key[..., :own_size], caches[1], latent.key_weight)),
        TorchCall(Tensor.copy_, (key[..., own_size:], caches[0])),
        TorchCall(_expand, (value, caches[1], latent.value_weight)),
    ]
    return list(steps), call.attention(query=query, key=key, value=value, page_table=None)
