"""The formats of checkpoints. Each turns a layer's tensors into a weight of parts."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ntcompile.loading.files import FLOATS, CheckpointError, Stored, require_scheme
from ntcompile.loading.packing import (
    WHOLE_INPUT,
    Packed,
    affine,
    codebook_of,
    codes_of,
    count_of,
    fields,
    group_of,
)
from ntcompile.ops.gemm.codebooks import (
    BITSANDBYTES_VALUES,
    E2M1,
    NESTED_BLOCK,
    Blockwise,
    Codebook,
)
from ntcompile.ops.gemm.quantised import Float8
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.scales import Exponents, Rescaled, powers_of

_WORDS, _BYTES, _FP8 = (torch.int32,), (torch.uint8,), (torch.float8_e4m3fn,)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Format:
    """`settings` is the config's `quantization_config`. What it cannot read raises at once."""

    settings: dict[str, Any]
    # The names, within a `Linear`, of the tensors that may stand beside `weight` or in its place.
    roles: ClassVar[tuple[str, ...]]

    def read(self, stored: Stored) -> Packed:
        raise NotImplementedError

    def setting(self, *names: str, default: Any = None) -> Any:
        """The makers' tools have had several names for some."""
        given = (self.settings[name] for name in names if self.settings.get(name) is not None)
        return next(given, default)


def _by_block(stored: Stored, block_n: int, block_k: int) -> tuple[int, ...]:
    *stack, n, k = stored.shape
    return *stack, count_of(block_n, n), count_of(block_k, k)


def _float8(stored: Stored, role: str, block_n: int, block_k: int) -> Rescaled:
    codes = stored.get("weight", None, _FP8)
    scales = stored.get(role, None, (*FLOATS, *_EXPONENTS))
    *stack, n, k = stored.shape
    if codes.shape == (*stack, k, n) and (stored.is_transposed or (stack and n != k)):
        codes, scales = codes.mT, scales.mT if scales.ndim == codes.ndim else scales
    weight = Float8(stored.shaped("weight", codes, stored.shape).contiguous())
    scales = stored.shaped(role, scales, _by_block(stored, block_n, block_k))
    scales = powers_of(scales.view(torch.uint8)) if scales.itemsize == 1 else scales.float()
    return affine(weight, 0, scales, block_n, block_k)


def _e2m1(stored: Stored, pairs: Tensor) -> Codebook:
    by_row = pairs.view(-1, stored.shape[-1] // 2)
    return codebook_of(lambda rows: fields(by_row[rows], 4), stored.shape, E2M1)


def _one_number(stored: Stored, role: str, dtypes: Any = FLOATS) -> Tensor:
    return stored.get(role, _by_block(stored, 0, 0), dtypes).float()


def _rounding_in_groups(group: int, **kind: Any) -> Rounding[Tensor]:
    require_scheme(group & (group - 1) == 0, f"activations in groups of {group}")
    return Rounding(group=group, **kind)


class Awq(Format):
    """`qweight` is (K, N / 8), and a word's nibbles are outputs 0, 2, 4, 6, 1, 3, 5 and 7."""

    roles = ("qweight", "qzeros", "scales")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        bits, version = self.setting("bits", "w_bit", default=4), self.setting("version", "format")
        require_scheme(bits == 4, f"AWQ in {bits} bits")
        require_scheme((version or "gemm").lower() == "gemm", f"AWQ's layout {version}")

    @staticmethod
    def _by_output(words: Tensor) -> Tensor:
        return fields(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T

    def read(self, stored: Stored) -> Packed:
        n, k = stored.shape
        group = group_of(self.setting("group_size", "q_group_size", default=128), k)
        words = stored.get("qweight", (k, n // 8), _WORDS)
        scales = stored.get("scales", (count_of(group, k), n), FLOATS)
        zeros: Any = 8
        if self.setting("zero_point", default=True) or stored.has("qzeros"):
            zeros = self._by_output(stored.get("qzeros", (len(scales), n // 8), _WORDS))

        def rows(part: slice) -> Tensor:
            return self._by_output(words[:, part.start // 8 : part.stop // 8])

        return Packed(affine(codes_of(rows, stored.shape, 4, group), zeros, scales.T, 1, group))


def _order_by_group(stored: Stored, role: str, group: int) -> Tensor | None:
    """The order in which the columns of each group are neighbours, unless they are already."""
    k = stored.shape[-1]
    indices = stored.get(role, (k,), (torch.int32, torch.int64))
    in_order = torch.arange(k, device=indices.device) // (group or k)
    if (indices == in_order).all():
        return None
    ordered, order = indices.sort(stable=True)
    stored.require((ordered == in_order).all(), role, f"does not make groups of {group or k}")
    return order.int()


class Gptq(Format):
    """`qweight` is packed along K, `qzeros` along N. Version 1 stores each zero less one."""

    roles = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        layout = "marlin" if self.setting("is_marlin_format") else self._layout
        require_scheme(layout in ("gptq", "gptq_v2"), f"GPTQ's layout {layout}")
        require_scheme(not self.setting("rotation", "adapter"), "GPTQ with rotations or adapters")
        require_scheme(self.setting("bits") in (4, 8), f"GPTQ in {self.setting('bits')} bits")

    @property
    def _layout(self) -> str:
        return self.setting("checkpoint_format", "format", default="gptq").lower()

    def _for_layer(self, stored: Stored) -> Gptq:
        """GPTQModel lists the layers that have settings of their own."""
        for pattern, own in self.setting("dynamic", default={}).items():
            if any(re.match(pattern.removeprefix("+:"), name) for name in stored.modules):
                return Gptq(self.settings | own)
        return self

    def read(self, stored: Stored) -> Packed:
        (n, k), setting = stored.shape, self._for_layer(stored).setting
        bits, group = setting("bits"), group_of(setting("group_size", default=128), k)
        words = stored.get("qweight", (count_of(32, k * bits), n), _WORDS)
        scales = stored.get("scales", (count_of(group, k), n), FLOATS)
        zeros: Any = stored.get("qzeros", (len(scales), count_of(32, n * bits)), _WORDS)
        zeros = (fields(zeros, bits)[:, :n].T + (self._layout == "gptq")) & (2**bits - 1)
        if setting("sym", default=True) and (zeros == 2 ** (bits - 1)).all():
            zeros = 2 ** (bits - 1)
        has_order = stored.has("g_idx") or setting("desc_act")
        order = _order_by_group(stored, "g_idx", group) if has_order else None

        def rows(part: slice) -> Tensor:
            return fields(words[:, part].T, bits)[:, slice(k) if order is None else order]

        codes = codes_of(rows, stored.shape, bits, group)
        return Packed(affine(codes, zeros, scales.T, 1, group), order=order)


class Fp8(Format):
    """e4m3, with a scale for each block or for the whole. `weight_scale_inv` multiplies too."""

    roles = ("weight_scale_inv", "weight_scale", "activation_scale", "input_scale")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        kind = self.setting("fmt", default="e4m3")
        require_scheme(kind == "e4m3", f"FP8 of the type {kind}")
        require_scheme(
            self._activations in ("dynamic", "static"), f"{self._activations} activations"
        )

    @property
    def _activations(self) -> str:
        return self.setting("activation_scheme", default="dynamic").lower()

    def read(self, stored: Stored) -> Packed:
        role = "weight_scale" if stored.has("weight_scale") else "weight_scale_inv"
        usual = (128, 128) if role == "weight_scale_inv" else None
        block_n, block_k = self.settings.get("weight_block_size", usual) or (0, 0)
        if self._activations == "static":
            name = "activation_scale" if stored.has("activation_scale") else "input_scale"
            rounding = Rounding(is_float=True, scale=_one_number(stored, name))
        else:
            is_coarse = self.setting("scale_fmt") == "ue8m0"
            rounding = _rounding_in_groups(block_k, is_float=True, power_of_two=is_coarse)
        return Packed(_float8(stored, role, block_n, group_of(block_k, stored.shape[-1])), rounding)


class Mxfp4(Format):
    """gpt-oss's experts: blocks of 32 codes, each with a power of two."""

    roles = ("weight_blocks", "weight_scales")

    def read(self, stored: Stored) -> Packed:
        blocks = _by_block(stored, 1, 32)
        stored.require(stored.shape[-1] % 32 == 0, "weight_blocks", "does not fill its last block")
        codes = _e2m1(stored, stored.get("weight_blocks", (*blocks, 16), _BYTES))
        return Packed(Exponents(codes, "mul", stored.get("weight_scales", blocks, _BYTES), 1, 32))


class CompressedTensors(Format):
    """Groups of layers have a scheme each: integers, fp8, NVFP4 or MXFP4."""

    roles = (
        *("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
        *("weight_global_scale", "input_scale", "input_zero_point", "input_global_scale"),
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        sparsity = self.setting("sparsity_config", default={}).get("format", "dense")
        self._require(sparsity == "dense", f"the sparse format {sparsity}")
        for name in ("kv_cache_scheme", "transform_config"):
            self._require(not self.setting(name), f"a {name}")
        for scheme in self._schemes:
            layout = scheme.get("format") or self.setting("format", default="")
            is_known = layout.endswith("-quantized") or layout == "mixed-precision"
            self._require(is_known, f"the format {layout}")
            self._require(scheme.get("weights"), "activations that are quantised without weights")
            self._require(not scheme.get("output_activations"), "output_activations")
            kind, bits = self._type(scheme["weights"])
            self._require(
                kind in ("int", "float") and bits in (4, 8), f"{kind} weights of {bits} bits"
            )

    @staticmethod
    def _require(condition: object, scheme: str) -> None:
        require_scheme(condition, f"compressed-tensors with {scheme}")

    @staticmethod
    def _type(arguments: dict[str, Any]) -> tuple[str, int]:
        return arguments.get("type", "int").lower(), arguments.get("num_bits", 8)

    @property
    def _schemes(self) -> list[dict[str, Any]]:
        schemes = list(self.setting("config_groups", default={}).values())
        self._require(all(isinstance(each, dict) for each in schemes), "schemes given by name")
        return schemes

    def _scheme_of(self, stored: Stored) -> dict[str, Any]:
        """A name comes before a pattern, and a pattern before a class."""
        targets = {target: each for each in self._schemes for target in each.get("targets", ())}
        names = [name for name in stored.modules if name in targets]
        patterns = [
            target
            for target in sorted(targets)
            if target.startswith("re:") and any(re.match(target[3:], n) for n in stored.modules)
        ]
        classes = [t for t in ("Embedding",) * stored.is_embedding + ("Linear",) if t in targets]
        if not (found := names + patterns + classes):
            raise CheckpointError(f"none of the config_groups has {stored.modules[0]} as a target")
        return targets[found[0]]

    @staticmethod
    def _strategy(arguments: dict[str, Any]) -> str:
        implied = "tensor" if arguments.get("group_size") is None else "group"
        return arguments.get("strategy") or implied

    def _blocks(self, arguments: dict[str, Any], width: int) -> tuple[int, int]:
        size, strategy = arguments.get("group_size"), self._strategy(arguments)
        if strategy == "block":
            block = arguments["block_structure"]
            block_n, size = map(int, block.split("x")) if isinstance(block, str) else block
            return block_n, group_of(size, width)
        is_known = strategy in ("tensor", "channel", "group", "tensor_group")
        self._require(is_known, f"the strategy {strategy}")
        return int(strategy != "tensor"), group_of(size, width)

    def _rounding(
        self, stored: Stored, arguments: dict[str, Any] | None
    ) -> Rounding[Tensor] | None:
        """Activations of FP4 stay in 16 bits."""
        kind, bits = self._type(arguments) if arguments else ("float", 16)
        if not arguments or (kind, bits) in (("float", 4), ("float", 16)):
            return None
        is_symmetric, strategy = arguments.get("symmetric", True), self._strategy(arguments)
        is_plain = (
            bits == 8 and (is_symmetric or kind == "int") and not arguments.get("scale_dtype")
        )
        self._require(is_plain, f"the activations {arguments}")
        if arguments.get("dynamic"):
            codes: Any = {"is_float": kind == "float", "is_symmetric": is_symmetric}
            if strategy == "tensor":
                return Rounding(group=WHOLE_INPUT, **codes)
            self._require(strategy in ("token", "group"), f"scales for each {strategy} of inputs")
            group = arguments["group_size"] if strategy == "group" else 0
            return _rounding_in_groups(group, **codes)
        self._require(strategy == "tensor", f"stored scales for each {strategy} of inputs")
        zero = None if is_symmetric else _one_number(stored, "input_zero_point", (torch.int8,))
        return Rounding(
            is_float=kind == "float", scale=_one_number(stored, "input_scale"), zero=zero
        )

    def _zeros(self, stored: Stored, bits: int, shape: tuple[int, ...]) -> Tensor:
        """Plus half of the range, as packed codes are. Older versions do not pack them."""
        role = "weight_zero_point"
        zeros = stored.get(role, None, (torch.int32, torch.int8))
        if zeros.dtype == torch.int8:
            return (stored.shaped(role, zeros, shape).int() + 2 ** (bits - 1)).byte()
        *stack, rows, columns = shape
        words = stored.shaped(role, zeros, (*stack, count_of(32, rows * bits), columns))
        return fields(words.mT, bits)[..., :rows].mT

    def _integers(self, stored: Stored, arguments: dict[str, Any]) -> Packed:
        (*leading, k), (_, bits) = stored.shape, self._type(arguments)
        block_n, group = self._blocks(arguments, k)
        has_order = stored.has("weight_g_idx") or arguments.get("actorder") in (
            "group",
            "dynamic",
            True,
        )
        order = _order_by_group(stored, "weight_g_idx", group) if has_order else None
        columns = slice(k) if order is None else order
        if stored.has("weight") and not stored.has("weight_packed"):
            signed = stored.get("weight", stored.shape, (torch.int8,)).view(-1, k)

            def rows(part: slice) -> Tensor:
                return (signed[part].view(torch.uint8) + 2 ** (bits - 1))[:, columns]

        else:
            words = stored.get("weight_packed", (*leading, count_of(32, k * bits)), _WORDS)

            def rows(part: slice) -> Tensor:
                return fields(words.flatten(0, -2)[part], bits)[:, columns]

        scales = stored.get("weight_scale", _by_block(stored, block_n, group), FLOATS)
        is_symmetric = arguments.get("symmetric", True)
        zeros = 2 ** (bits - 1) if is_symmetric else self._zeros(stored, bits, scales.shape)
        codes = codes_of(rows, stored.shape, bits, group)
        return Packed(affine(codes, zeros, scales, block_n, group), order=order)

    def _float4(self, stored: Stored, group: int) -> Rescaled:
        pairs = stored.get("weight_packed", (*stored.shape[:-1], stored.shape[-1] // 2), _BYTES)
        scales = stored.get("weight_scale", _by_block(stored, 1, group), (*_FP8, *_BYTES))
        if scales.dtype == torch.uint8:
            return Exponents(_e2m1(stored, pairs), "mul", scales, 1, group)
        weight = affine(_e2m1(stored, pairs), 0, scales, 1, group)
        return affine(weight, 0, 1 / _one_number(stored, "weight_global_scale"), 0, 0)

    def read(self, stored: Stored) -> Packed:
        scheme = self._scheme_of(stored)
        arguments, rounding = (
            scheme["weights"],
            self._rounding(stored, scheme.get("input_activations")),
        )
        if stored.has("weight_shape"):
            shape = stored.get("weight_shape", None, (torch.int32, torch.int64)).tolist()
            is_right = tuple(shape) in (stored.shape, stored.shape[-2:])
            stored.require(is_right, "weight_shape", f"is {shape}, not {list(stored.shape)}")
        kind, bits = self._type(arguments)
        if kind == "int":
            return self._integers(stored, arguments)._replace(rounding=rounding)
        self._require(arguments.get("symmetric", True), "floats that have zero points")
        block_n, group = self._blocks(arguments, stored.shape[-1])
        if bits == 8:
            return Packed(_float8(stored, "weight_scale", block_n, group), rounding)
        return Packed(self._float4(stored, group), rounding)


class Bitsandbytes(Format):
    """NF4 and FP4. The weight is one line of codes, the high nibble first, cut into blocks."""

    _STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in BITSANDBYTES_VALUES)
    roles = (
        *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
        *_STATES,
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        require_scheme(self.setting("load_in_4bit", "_load_in_4bit"), "bitsandbytes in 8 bits")

    def _state(self, stored: Stored) -> dict[str, Any]:
        role = next(filter(stored.has, self._STATES), self._STATES[0])
        try:
            state = json.loads(bytes(stored.get(role, None, _BYTES).tolist()))
        except (json.JSONDecodeError, UnicodeDecodeError):
            state = {}
        shape = state.get("shape")
        stored.require(
            shape == list(stored.shape), role, f"is for {shape}, not {list(stored.shape)}"
        )
        return state

    def read(self, stored: Stored) -> Packed:
        state, (n, k) = self._state(stored), stored.shape
        line = stored.get("weight", None, (*_BYTES, *FLOATS)).flatten().view(torch.uint8)
        stored.shaped("weight", line, (count_of(2, n * k),))

        def rows(part: slice) -> Tensor:
            start, stop = part.start * k, min(part.stop, n) * k  # A part begins at a byte.
            pairs = line[start // 2 : count_of(2, stop)]
            return torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: stop - start].view(-1, k)

        values = tuple(stored.get("weight.quant_map", (16,), FLOATS).tolist())
        blocks, is_nested = count_of(state["blocksize"], n * k), "nested_offset" in state
        scales = [stored.get("weight.absmax", (blocks,), _BYTES if is_nested else FLOATS)]
        if is_nested:
            size = state["nested_blocksize"]
            require_scheme(size == NESTED_BLOCK, f"bitsandbytes with nested blocks of {size}")
            scales += [
                stored.get("weight.nested_quant_map", (256,), (torch.float32,)),
                stored.get("weight.nested_absmax", (count_of(size, blocks),), (torch.float32,)),
                torch.tensor(state["nested_offset"], dtype=torch.float32, device=line.device),
            ]
        codes = codebook_of(rows, stored.shape, values)
        return Packed(Blockwise.of(codes, (n, k), state["blocksize"], torch.reshape, *scales))


_FORMATS = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": Bitsandbytes,
}


def format_of(settings: dict[str, Any]) -> Format:
    is_old = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method") or ("bitsandbytes" if is_old else None)
    name = str(getattr(method, "value", method)).lower()
    require_scheme(name in _FORMATS, f"the quant_method {name}, but only {', '.join(_FORMATS)}")
    return _FORMATS[name](settings)
