"""Read the LoRA adapters that a call uses out of PEFT's layers. Idle adapters are not visited."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ntcompile._compat import peft as compat
from ntcompile._compat.modules import children_of, hook_tables_of, tensor_tables_of
from ntcompile.errors import require_support
from ntcompile.generation.adapters import caches
from ntcompile.generation.adapters.interface import CausalLM
from ntcompile.generation.adapters.training import with_layers
from ntcompile.generation.lora import Adapted, Adapter, Layout, Site

# The slots for a mixed batch take this much memory, if that gives a usual number of them.
_BANK_BYTES, _USUAL_SLOTS = 1 << 30, (8, 32)
_TABLES = operator.itemgetter("lora_A", "lora_B", "lora_dropout")

# Calls share steps only if their layouts, or their adapters, are the same objects.
_layout = functools.lru_cache(maxsize=256)(Layout)
_IN_USE: weakref.WeakValueDictionary[Hashable, Adapter] = weakref.WeakValueDictionary()


class _Weights(NamedTuple):
    """The fields of an `Adapter`, and the modules that they come from."""

    sites: tuple[int, ...]
    downs: list[Tensor]
    ups: list[Tensor]
    scales: tuple[float, ...]
    modules: list[nn.Module]


def _are_untouched(modules: Sequence[nn.Module]) -> bool:
    """Whether each runs its class's `forward`, and nothing else."""
    attributes = list(map(vars, modules))
    has_hooks = any(chain.from_iterable(map(hook_tables_of, attributes)))
    return not (has_hooks or any("forward" in own for own in attributes))


def _drops_nothing(module: Any) -> bool:
    kind = type(module)
    return kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p))


class Adapters:
    """Those that are named, or else the active one. `Unsupported` if PEFT's own layers must run.

    `modules` are the model's, but for its LoRA layers and their adapters.
    """

    def __init__(self, model: Any, wrapper: Any = None, names: Sequence[str] | None = None) -> None:
        self._arguments = model, wrapper, names
        if names is not None:
            require_support(compat.takes_adapter_names(wrapper), "it is no PeftModel with LoRA")
        # PEFT ignores the names while its adapters are disabled.
        self.are_named = names is not None and wrapper.has_active_enabled_adapter
        self._walk(model)
        self._tables = [
            [children_of(vars(table)) for table in _TABLES(children_of(vars(layer)))]
            for layer in self._layers.values()
        ]
        if names is not None and self.are_named:
            self._check(wrapper, names)
        layers = list(self._layers.values())
        require_support(layers, "its adapters are on no linear layer")
        is_plain = all(x.cast_input_dtype_enabled and not x.merged for x in layers)
        require_support(is_plain and _are_untouched(layers), "its LoRA layers have been altered")

        chosen = dict.fromkeys(names or ()) if self.are_named else [None]
        self._weights = {name: self._read(name) for name in chosen}
        self.sites = tuple(self._sites())

    def read_again(self) -> Adapters:
        return Adapters(*self._arguments)

    def _walk(self, model: nn.Module) -> None:
        """In the order of `modules_of`."""
        self._layers: dict[str, Any] = {}
        found: dict[int, nn.Module] = {}
        is_lora: Any = functools.cache(compat.is_linear_lora)
        pending = deque([("", model)])
        while pending:
            path, module = pending.popleft()
            children = children_of(vars(module))
            if id(module) in found:
                require_support(not children, "the model holds one of its blocks twice")
            elif is_lora(type(module)):
                self._layers[path[:-1]] = module
                children = {"base_layer": children["base_layer"]}
            found[id(module)] = module
            pending += (
                (f"{path}{n}.", child) for n, child in children.items() if child is not None
            )
        for layer in self._layers.values():
            del found[id(layer)]
        self.modules = list(found.values())

    def _check(self, wrapper: Any, names: Sequence[str]) -> None:
        distinct = list(set(names) - {compat.BASE})
        is_known = all(any(name in downs for downs, *_ in self._tables) for name in distinct)
        if wrapper.base_model.training or not is_known:
            compat.check_names(wrapper, names)
        for layer in self._layers.values():
            compat.check_rows(layer, distinct, distinct)
        for kind in set(map(type, self.modules)):
            reason = f"the model has a layer of PEFT's {kind.__name__}"
            require_support(not issubclass(kind, compat.ADAPTED), reason)

    def _read(self, name: str | None) -> _Weights:
        """None stands for the active adapter."""
        sites, scales, downs, ups, dropouts = [], [], [], [], []
        for site, (layer, (a, b, dropout)) in enumerate(zip(self._layers.values(), self._tables)):
            own = layer.active_adapters if name is None else (name,)
            for each in () if layer.disable_adapters or name == compat.BASE else own:
                if each in a:
                    require_support(each not in layer.lora_variant, "it uses a variant of LoRA")
                    sites.append(site)
                    scales.append(layer.scaling[each])
                    downs.append(a[each])
                    ups.append(b[each])
                    dropouts.append(dropout[each])
        require_support(len(set(sites)) == len(sites), "several adapters are active")
        require_support(all(map(_drops_nothing, dropouts)), "an adapter's dropout is active")
        modules = [*downs, *ups, *dropouts]
        tables = [tensor_tables_of(vars(linear))[0] for linear in (*downs, *ups)]
        weights = [table.get("weight") for table in tables]
        kinds = set(map(type, chain(downs, ups, weights, scales)))
        is_plain = kinds <= {nn.Linear, nn.Parameter, int, float} and _are_untouched(modules)
        require_support(is_plain, "an adapter's layers have been altered")
        require_support(all(t.get("bias") is None for t in tables), "an adapter has a bias")
        count = len(sites)
        return _Weights(tuple(sites), weights[:count], weights[count:], tuple(scales), modules)

    def _sites(self) -> list[Site]:
        """For a mixed batch they fit every adapter, so that other names compile nothing new."""
        layers = list(self._layers.values())
        ranks, dtypes = [0] * len(layers), [set[torch.dtype]() for _ in layers]
        for site, (layer, (downs, *_)) in enumerate(zip(layers, self._tables)):
            if self.are_named and downs:
                ranks[site] = max(layer.r.values())
                dtypes[site].add(next(iter(downs.values())).weight.dtype)
        for weights in self._weights.values():
            for site, down, up in zip(*weights[:3]):
                (rank, inputs), layer = down.shape, layers[site]
                fits = inputs == layer.in_features and up.shape == (layer.out_features, rank)
                require_support(fits, "an adapter does not fit its layer")
                ranks[site] = max(ranks[site], rank)
                dtypes[site] |= {down.dtype, up.dtype}
        widest = (functools.reduce(torch.promote_types, own) if own else None for own in dtypes)
        return [
            Site(path, layer.in_features, layer.out_features, rank, dtype)
            for (path, layer), rank, dtype in zip(self._layers.items(), ranks, widest)
        ]

    @property
    def tensors(self) -> list[Tensor]:
        return [t for weights in self._weights.values() for t in (*weights.downs, *weights.ups)]

    @property
    def watched(self) -> list[nn.Module]:
        """All the modules that decide the call's results."""
        layers = list(self._layers.values())
        tables = (table for layer in layers for table in _TABLES(children_of(vars(layer))))
        used = (module for weights in self._weights.values() for module in weights.modules)
        return [*self.modules, *layers, *tables, *used]

    def stripped(self, stand_in: Adapted | None = None) -> Any:
        """A view of the model with no adapter."""
        empty = stand_in or Adapted()
        layers = {path: empty.around(layer) for path, layer in self._layers.items()}
        return with_layers(self._arguments[0], layers)

    def layout(self, heads: frozenset[str] | None) -> Layout:
        """With no `heads`, a step has one adapter."""
        if heads is None:
            return _layout(self.sites)
        least, most = _USUAL_SLOTS
        least = min(least, len(self._arguments[0].peft_config) + 1)
        affordable = _BANK_BYTES // max(sum(site.nbytes for site in self.sites), 1)
        return _layout(self.sites, min(max(affordable, least), most), heads)

    def by_name(self, layout: Layout) -> dict[str | None, Adapter]:
        found = {}
        for name, (sites, downs, ups, scales, _) in self._weights.items():
            key = layout, sites, scales, *map(id, downs), *map(id, ups)
            found[name] = _IN_USE.setdefault(key, Adapter(layout, sites, downs, ups, scales))
        return found

    def require_a_name_for_each(self, rows: int, names: Sequence[str]) -> None:
        if len(names) != rows:
            compat.check_rows(next(iter(self._layers.values())), range(rows), names)

    @torch.no_grad()
    def heads(self, interface: CausalLM, device: torch.device) -> frozenset[str] | str | None:
        """The layers that get only the last tokens, if all the others get a step's own tokens.

        None if a layer gets anything else, such as the cache. Or why no adapter can be named.
        """
        if not interface.reads_prompts:
            return "transformers reads this model's prompts"
        shapes: dict[int, set[tuple[int, ...]]] = {}

        class Noting(Adapted):
            def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                shapes.setdefault(id(self.base_layer), set()).add(x.shape[:-1])
                return super().forward(x, *args, **kwargs)

        model, view = self._arguments[0], self.stripped(Noting())
        view, cache = interface.new_overlay().applied_to(view), caches.new_cache(model)
        more: Any = {"logits_to_keep": 1} if interface.takes_logits_to_keep else {}
        for positions in torch.arange(7, device=device).expand(2, -1).split([4, 3], 1):
            shapes.clear()
            interface.logits(view, positions, positions, None, cache, **more)
        seen = {path: shapes.get(id(layer.base_layer)) for path, layer in self._layers.items()}
        decoder = set(model.get_decoder().modules())
        if any(seen[path] is None and layer in decoder for path, layer in self._layers.items()):
            return "a text does not pass through all of the decoder's LoRA layers"
        heads = frozenset(path for path, own in seen.items() if own == {(2, 1)})
        return heads if all(own in (None, {(2, 1)}, {(2, 3)}) for own in seen.values()) else None
