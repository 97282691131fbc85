"""transformers' hooks for a quantised checkpoint. It loads the other tensors, and we the packed."""

from __future__ import annotations

import collections
import copy
import os
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ntcompile._compat import checkpoints as compat
from ntcompile.loading.experts import pack_experts
from ntcompile.loading.files import CheckpointError, Files, require_scheme
from ntcompile.loading.formats import format_of
from ntcompile.loading.modules import LIKE, Operands, PackedLinear, PackedWeight
from ntcompile.loading.targets import find_targets

_METHOD = "ntcompile"
# transformers loads these as tensors that our rules read.
_LEFT_TO_TRANSFORMERS = ("torchao",)
_CANNOT_SAVE = "packed weights are saved by copying them from the files that they came from, but"


def take_over(config: Any, key_mapping: dict[str, str] | None) -> bool:
    """Have transformers use our quantizer, if `config` is that of a quantised checkpoint."""
    holders = (config, config.get_text_config(decoder=True))
    found = filter(None, (getattr(holder, "quantization_config", None) for holder in holders))
    settings: Any = next(found, {})
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if not settings or settings.get("quant_method") in _LEFT_TO_TRANSFORMERS:
        return False
    format_of(settings)  # It refuses a scheme before any weight is downloaded.
    own = {"settings": settings, "key_mapping": key_mapping}
    config.quantization_config = {"quant_method": _METHOD, **own}
    return True


@register_quantization_config(_METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, quant_method: str, settings: Any, key_mapping: Any) -> None:
        self.quant_method, self.settings, self.key_mapping = quant_method, settings, key_mapping


def _share_inputs(model: nn.Module) -> None:
    """Sibling layers that round or reorder their input alike can then do so once."""
    for parent in model.modules():
        layers = [c.packed["weight"] for c in parent.children() if isinstance(c, PackedLinear)]
        for name in ("rounding", "orders"):
            seen: list[Operands] = []
            for layer in (layer for layer in layers if getattr(layer, name) is not None):
                seen.append(own := getattr(layer, name))
                setattr(layer, name, next(filter(own.equals, seen)))


def _untie(model: Any, name: str) -> None:
    """A head that was quantised no longer equals the embedding."""
    tied = model.all_tied_weights_keys
    require_scheme(name not in tied.values(), f"a quantised {name} that other weights are tied to")
    if tied.pop(name, None):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _make_room(model: Any, path: str, names: list[str]) -> None:
    """Take a module's quantised parameters out of transformers' way."""
    module = model.get_submodule(path)
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        model.set_submodule(path, PackedLinear(weight, module.bias))
    elif hasattr(module, "has_gate"):
        pack_experts(module, names)
    else:  # Such as a router, whose own code reads its weight.
        for name in names:
            planned = getattr(module, name).detach()
            delattr(module, name)
            setattr(module, name, planned)
        module.register_buffer(LIKE, planned.new_empty(1), persistent=False)


@register_quantizer(_METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **_: Any
    ) -> None:
        config = self.quantization_config
        self.format = format_of(config.settings)
        self.paths = list(map(os.path.abspath, checkpoint_files))
        self.sizes = collections.Counter[str]()
        by_module = collections.defaultdict(list)
        with Files(self.paths) as files:
            self.targets = find_targets(model, files, self.format, config.key_mapping)
            for target in self.targets:
                _untie(model, target.name)
                by_module[target.module].append(target.attribute)
                sizes = map(files.size_of, target.keys(files, self.format).values())
                self.sizes[f"{target.module}.{LIKE}"] += sum(sizes)
        for path, names in by_module.items():
            _make_room(model, path, names)
        compat.expect_unused(model, (f"{path}." for path in by_module))
        self.planned = {name: (t.shape, t.dtype) for name, t in model.state_dict().items()}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> int:
        """For a device map, one buffer stands for the packed tensors that are yet to come."""
        return self.sizes.get(param_name, param.element_size())

    def _check_others(self, model: Any) -> None:
        """Under a quantizer, transformers may leave a tensor's shape unchecked, and it uncast."""
        for name, tensor in model.state_dict(keep_vars=True).items():
            shape, dtype = self.planned.get(name, (tensor.shape, tensor.dtype))
            if tensor.shape != shape:
                raise CheckpointError(
                    f"the checkpoint's {name} has the shape {list(tensor.shape)}, not {list(shape)}"
                )
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(compat.dtype_of(model, name, dtype))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._check_others(model)
        with Files(self.paths) as files:
            for target in self.targets:
                module = model.get_submodule(target.module)
                require_scheme(not module.like.is_meta, "offloading the buffers of packed layers")
                packed = target.read(files, self.format, module.like.device).eval()
                if hasattr(module, "packed"):
                    module.packed[target.attribute] = packed
                    continue
                is_plain = packed.rounding is None or target.is_embedding
                require_scheme(is_plain, f"rounded activations in {target.module}")
                rows = packed.unpacked(compat.dtype_of(model, target.name, module.like.dtype))
                weight = (rows.mT if target.is_transposed else rows).contiguous()
                setattr(module, target.attribute, nn.Parameter(weight))
        _share_inputs(model)
        compat.finish_loading(model)
        model.config.quantization_config = copy.deepcopy(self.format.settings)
        del self.planned, self.sizes
        return model

    def is_serializable(self) -> bool:
        if gone := [path for path in self.paths if not os.path.isfile(path)]:
            raise CheckpointError(f"{_CANNOT_SAVE} {gone[0]} is gone")
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """Packed weights never change, so they are saved as the checkpoint had them."""
        if compat.saves_only_adapters(model):
            return None, {}
        state, targets = model.state_dict(), {target.name: target for target in self.targets}
        with Files(self.paths) as files:
            for path, packed in model.named_modules(remove_duplicate=False):
                if not isinstance(packed, PackedWeight):
                    continue
                target = targets.get(name := ".".join(path.rsplit(".packed.", 1)))
                device = next(packed.buffers()).device
                if target is None or not packed.equals(target.read(files, self.format, device)):
                    raise CheckpointError(f"{_CANNOT_SAVE} those do not have this model's {name}")
                for key in packed.state_dict(prefix=f"{path}."):
                    del state[key]
                state |= {
                    new: files.read(key) for new, key in target.keys(files, self.format).items()
                }
        return state, {}
