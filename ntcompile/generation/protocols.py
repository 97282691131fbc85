"""All that the engine knows of a model, and of a drafter."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ntcompile.generation.cache.spec import CacheSpec

if TYPE_CHECKING:
    from ntcompile.generation.batch import Batch, Decode, Prefill


class Overlay(Protocol):
    """The modules that the engine runs in place of some of the model's own."""

    def applied_to(self, model: Any) -> Any: ...
    def stretch_to(self, model: Any, length: int) -> None:
        """Set RoPE's frequencies for the next steps."""


class ModelOverlay(Overlay, Protocol):
    def applied_to(
        self, model: Any, is_traced: bool = False, layers: Mapping[str, Any] | None = None
    ) -> Any:
        """What is traced is the same whether or not the model is being trained.

        `layers` are further modules to exchange, by their paths.
        """


class Interface(Hashable, Protocol):
    """A kind of model."""

    @property
    def cache(self) -> CacheSpec: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def logits_dtype(self) -> torch.dtype: ...
    @property
    def max_length(self) -> int: ...
    @property
    def is_packed(self) -> bool:
        """Whether a step may hold texts of different lengths."""

    @property
    def pads_keys(self) -> bool:
        """If not, each length is a size of its own, and so no step is recorded."""

    @property
    def masks_sources(self) -> bool:
        """Whether a step may hold encoder's outputs of different lengths, and pad them."""

    @property
    def reads_prompts(self) -> bool:
        """Whether a step may read several tokens of a text."""

    @property
    def pads_prompts(self) -> bool:
        """Whether its states stay zero through hidden tokens, so that those may precede a text."""

    @property
    def depends_on_cuts(self) -> bool:
        """If so, a prompt must be read in chunks, and each later token in a step of its own."""

    def stepwise(self, model: Any) -> Any:
        """A view of the model in which a chunk gives what a step for each token would."""

    def new_overlay(self) -> ModelOverlay: ...
    def forward(
        self, model: Any, pools: list[list[Tensor]], states: list[Tensor], batch: Batch
    ) -> Tensor:
        """Cache the batch's tokens, and give a row of logits for each output."""


class Drafter(Hashable, Protocol):
    """A way to guess each text's next tokens. Its module, if it has one, is passed to it."""

    @property
    def cache(self) -> CacheSpec:
        """What it keeps of each text. If it keeps nothing, one pass makes all the drafts."""

    @property
    def reads_features(self) -> bool:
        """If so, its last layer holds the module's `features` of the model's hidden states."""

    def new_overlay(self) -> Overlay: ...
    def forward(
        self,
        model: Any,
        module: Any,
        pools: list[list[Tensor]],
        states: list[Tensor],
        inputs: Decode | Prefill,
    ) -> Tensor:
        """Read a chunk of a text, or append a draft to each text. The result is not used."""
