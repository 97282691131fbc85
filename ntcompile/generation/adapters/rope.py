"""RoPE whose frequencies depend on the length: transformers' `dynamic` and `longrope`.

Such a module branches on its positions and replaces its own buffer, which no graph can do. The
engine runs a copy with plain RoPE instead, and writes that copy's frequencies between two steps.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ntcompile._compat.modules import shallow_copy
from ntcompile.errors import require_support
from ntcompile.generation.adapters.overlay import overlaid


class Table(NamedTuple):
    """The frequencies of one module, for one type of layer. They change past `limit` tokens."""

    path: str
    layer_type: str | None
    kind: str
    limit: int

    def name(self, attribute: str) -> str:
        return attribute if self.layer_type is None else f"{self.layer_type}_{attribute}"


def tables_of(model: Any) -> Iterator[Table]:
    for path, module in model.named_modules():
        kinds = vars(module).get("rope_type")
        for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if kind == "dynamic":
                yield Table(path, layer_type, kind, module.original_max_seq_len)
            elif kind == "longrope":
                parameters = module.config.rope_parameters
                parameters = parameters.get(layer_type, parameters)
                yield Table(path, layer_type, kind, parameters["original_max_position_embeddings"])


class Frequencies:
    """The buffers of those copies. A CUDA graph holds their addresses."""

    def __init__(self, tables: tuple[Table, ...]) -> None:
        self._tables = tables
        self._buffers: dict[Table, Tensor] = {}

    def _original(self, model: Any, table: Table) -> Tensor:
        return getattr(model.get_submodule(table.path), table.name("original_inv_freq"))

    def _buffer(self, model: Any, table: Table) -> Tensor:
        if table not in self._buffers:
            self._buffers[table] = self._original(model, table).to(torch.float32, copy=True)
        return self._buffers[table]

    def stretch_to(self, model: Any, length: int) -> None:
        for table in self._tables:
            frequencies = self._original(model, table)
            if length > table.limit:
                config, device = model.get_submodule(table.path).config, frequencies.device
                tokens = (
                    torch.full((), length, device=device) if table.kind == "dynamic" else length
                )
                compute = ROPE_INIT_FUNCTIONS[table.kind]
                frequencies, _ = compute(config, device, tokens, layer_type=table.layer_type)
            self._buffer(model, table).copy_(frequencies)

    def applied_to(self, model: Any) -> Any:
        modules = {
            table.path: shallow_copy(model.get_submodule(table.path)) for table in self._tables
        }
        for table in self._tables:
            module = modules[table.path]
            setattr(module, table.name("inv_freq"), self._buffer(model, table))
            by_type = table.layer_type and module.rope_type | {table.layer_type: "default"}
            module.rope_type = by_type or "default"
        return overlaid(model, modules)


def require_no_other_use_of_the_length(model: Any, tables: tuple[Table, ...]) -> None:
    """On each side of a limit, a copy must rotate the first tokens as the module itself does."""
    frequencies = Frequencies(tables)
    for table in tables:
        x = torch.zeros(1, device=model.device)
        arguments = () if table.layer_type is None else (table.layer_type,)
        for length in (table.limit, table.limit + 1, 2 * table.limit):
            positions = torch.tensor([[1, 2, length - 1]], device=model.device)
            module = copy.deepcopy(model.get_submodule(table.path))
            module(x, positions[:, :1], *arguments)  # This ends any earlier stretch.
            frequencies.stretch_to(model, length)
            plain = frequencies.applied_to(model).get_submodule(table.path)
            ours, theirs = plain(x, positions[:, :2], *arguments), module(x, positions, *arguments)
            pairs = zip(ours, theirs)
            is_alike = all(torch.allclose(a, b[..., :2, :], atol=1e-6) for a, b in pairs)
            require_support(is_alike, "its RoPE depends on the length in a way of its own")
