"""Quantised checkpoints, written and read back by the code of those who make each format.

A maker turns a matrix into its tensors by their roles, and says which matrix they stand for.
"""

import dataclasses
import importlib.metadata
import importlib.util
import itertools
import json
import re
import shutil
from collections.abc import Callable
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from numerics import DEVICE
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

FP8 = torch.float8_e4m3fn


def library(name):
    """A machine with a GPU may lack these. Any other run has them."""
    return (pytest.importorskip if DEVICE == "cuda" else importlib.import_module)(name)


@dataclasses.dataclass
class Maker:
    settings: dict
    pack: Callable
    # Given a layer's tensors and its input, that input as the layer rounds it.
    round: Callable | None = None


def _range_of(values, args):
    if args.strategy == "tensor":
        return values.aminmax()
    rows, columns = args.block_structure or (1, args.group_size or values.shape[1])
    padded = F.pad(values, (0, -values.shape[1] % columns, 0, -len(values) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def _scheme(weights, inputs=None):
    scheme = library("compressed_tensors.quantization").QuantizationScheme
    return scheme(targets=["Linear"], weights=weights, input_activations=inputs)


def _fake_quantise(args, tensors, x):
    module = torch.nn.Module()
    vars(module).update(tensors)
    quantization = library("compressed_tensors.quantization")
    module.quantization_status = quantization.QuantizationStatus.COMPRESSED
    return quantization.forward_quantize(module, x, "input", args)


def compressed(layout, inputs=None, input_range=lambda: (-3.0, 4.0), **weights):
    scheme, utils = _scheme(weights, inputs), library("compressed_tensors.quantization.utils")
    compressor = library("compressed_tensors").BaseCompressor.get_value_from_registry(layout)

    def pack(weight):
        state, args = {"weight": weight}, scheme.weights
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(*weight.aminmax())
        found = utils.calculate_qparams(
            *_range_of(weight, args), args, state.get("weight_global_scale")
        )
        state["weight_scale"], state["weight_zero_point"] = found
        if inputs and not inputs.get("dynamic"):
            found = utils.calculate_qparams(*torch.tensor(input_range()), scheme.input_activations)
            state["input_scale"], state["input_zero_point"] = found
        tensors = compressor.compress(state, scheme)
        if "fp4" not in layout:
            return tensors, compressor.decompress(tensors, scheme)["weight"]
        # Its own `decompress` rounds to bfloat16.
        unpack = library("compressed_tensors.compressors.nvfp4.helpers").unpack_fp4_from_uint8
        codes = unpack(tensors["weight_packed"], *weight.shape, torch.float32)
        scales = compressor.decompress(tensors, scheme)["weight_scale"].float()
        dequantize = library("compressed_tensors.quantization").dequantize
        return tensors, dequantize(
            codes, scales, None, args, None, tensors.get("weight_global_scale")
        )

    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": json.loads(scheme.model_dump_json())},
        "ignore": ["lm_head"],
    }
    return Maker(settings, pack, inputs and partial(_fake_quantise, scheme.input_activations))


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def _scales(weight, *shape, steps=5):
    return (torch.rand(shape) + 0.5) * weight.std() / steps


def awq(group):
    def pack(weight):
        n, k = weight.shape
        size = group if group > 0 else k
        tensors = {"qweight": _words(k, n // 8), "qzeros": _words(k // size, n // 8)}
        tensors["scales"] = _scales(weight, k // size, n).half()
        converter = library("compressed_tensors.entrypoints.convert").AutoAWQConverter(4, size)
        state = converter.process({f"layer.{role}": tensor for role, tensor in tensors.items()})
        state = {key.removeprefix("layer."): tensor for key, tensor in state.items()}
        state["weight_scale"] = state["weight_scale"].float()
        compressor = library("compressed_tensors.compressors").PackedQuantizationCompressor
        scheme = _scheme({"num_bits": 4, "symmetric": False, "group_size": size})
        return tensors, compressor.decompress(state, scheme)["weight"]

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return Maker(settings | {"zero_point": True}, pack)


@cache
def _gptq_layer():
    """AutoGPTQ's layer alone, because its package needs an older transformers."""
    try:
        package = importlib.metadata.distribution("auto_gptq")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs `pip install --no-deps auto-gptq`")
    file = package.locate_file("auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    spec = importlib.util.spec_from_file_location("gptq_layer", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.QuantLinear


def gptq(bits, group, sym=True, desc_act=False, version=1, seed_of=lambda width: width):
    """By default, layers with the same input get the same order."""

    def pack(weight):
        (n, k), middle = weight.shape, 2 ** (bits - 1)
        layer = _gptq_layer()(bits, group, k, n, bias=False)
        g_idx = layer.g_idx
        if desc_act:
            g_idx = g_idx[torch.randperm(k, generator=torch.Generator().manual_seed(seed_of(k)))]
        scales = _scales(weight, n, len(layer.scales), steps=middle / 2).half().float()
        zeros = (
            torch.full(scales.shape, middle) if sym else torch.randint(1, 2 * middle, scales.shape)
        )
        linear = torch.nn.Linear(k, n, bias=False)
        linear.weight.data = (torch.randint(2 * middle, (n, k)) - zeros[:, g_idx]) * scales[
            :, g_idx
        ]
        layer.pack(linear, scales, zeros.float(), g_idx)
        tensors = layer.state_dict() | {"scales": layer.scales.half()}
        if version == 2:  # Each field has one more.
            tensors["qzeros"] = tensors["qzeros"] + (2**32 - 1) // (2**bits - 1)
        return tensors, layer(torch.eye(k)).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    layout = {"desc_act": desc_act, "checkpoint_format": ("gptq", "gptq_v2")[version - 1]}
    return Maker(settings | layout, pack)


def block_fp8(block=(128, 128), dtype=torch.float32):
    def pack(weight):
        codes = (weight / weight.abs().max() * 400).to(FP8)
        shape = [-(-size // side) for size, side in zip(weight.shape, block)]
        scales = _scales(weight, *shape, steps=100).to(dtype)
        converters = library("compressed_tensors.entrypoints.convert")
        converter = converters.FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
        state = {"weight": codes, "weight_scale_inv": scales}
        return state, converter._create_dequantized_weight(codes, scales.float())

    def rounded(_, x):
        inputs = {"type": "float", "strategy": "group", "group_size": block[1], "dynamic": True}
        args = library("compressed_tensors.quantization").QuantizationArgs(**inputs)
        return _fake_quantise(args, {}, F.pad(x, (0, -x.shape[-1] % block[1])))[..., : x.shape[-1]]

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return Maker(settings, pack, rounded)


def mxfp4():
    def pack(stack):
        from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

        experts, k, n = stack.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        twin = _convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"weight_blocks": blocks, "weight_scales": scales}, twin

    return Maker({"quant_method": "mxfp4"}, pack)


def bitsandbytes(kind="nf4", nested=False, block=64):
    @torch.compiler.set_stance("force_eager")  # It would compile its code for odd sizes.
    def pack(weight):
        functional = library("bitsandbytes.functional")
        options = {"quant_type": kind, "compress_statistics": nested, "blocksize": block}
        codes, state = functional.quantize_4bit(weight.contiguous(), **options)
        tensors = {f"weight.{role}": t.clone() for role, t in state.as_dict(packed=True).items()}
        return tensors | {"weight": codes}, functional.dequantize_4bit(codes, state)

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return Maker(settings, pack)


_INT4 = partial(compressed, "pack-quantized", num_bits=4)
_FP8 = partial(compressed, "float-quantized", type="float")
_FP4 = partial(compressed, type="float", num_bits=4)
_BY_TOKEN = {"strategy": "token", "dynamic": True}
_BY_INPUT = {"strategy": "tensor", "dynamic": True}
MAKERS = {
    "awq": partial(awq, 32),
    "awq_by_row": partial(awq, -1),
    "gptq": partial(gptq, 4, 128),
    "gptq_ordered": partial(gptq, 4, 64, sym=False, desc_act=True),
    "gptq_v2": partial(gptq, 4, -1, sym=False, version=2),
    "gptq_8_bits": partial(gptq, 8, 32, sym=False, desc_act=True),
    "int4": partial(_INT4, group_size=32),
    "int4_zeros": partial(_INT4, group_size=16, symmetric=False),
    "int4_by_row": partial(_INT4, strategy="channel", symmetric=False),
    "int8": partial(compressed, "pack-quantized", strategy="channel", symmetric=False),
    "int8_tokens": partial(compressed, "int-quantized", _BY_TOKEN, strategy="channel"),
    "int8_static": partial(compressed, "int-quantized", {"strategy": "tensor", "symmetric": False}),
    "int8_whole_input": partial(compressed, "int-quantized", _BY_INPUT | {"symmetric": False}),
    "fp8_whole_input": partial(_FP8, _BY_INPUT | {"type": "float"}),
    "fp8_weights": partial(_FP8, strategy="block", block_structure=[48, 64]),
    "fp8_tokens": partial(_FP8, _BY_TOKEN | {"type": "float"}, strategy="channel"),
    "fp8_static": partial(_FP8, {"type": "float"}),
    "fp8_blocks": block_fp8,
    "fp8_powers": partial(block_fp8, (64, 64), torch.float8_e8m0fnu),
    "nvfp4": partial(
        _FP4, "nvfp4-pack-quantized", strategy="tensor_group", group_size=16, scale_dtype=FP8
    ),
    "mxfp4_dense": partial(_FP4, "mxfp4-pack-quantized", group_size=32, scale_dtype=torch.uint8),
    "nf4": bitsandbytes,
    "nf4_nested": partial(bitsandbytes, nested=True),
    "fp4": partial(bitsandbytes, "fp4", True, 128),
}


def calibrated_apart(name, layers_in_a_range):
    """With stored scales for its inputs that differ from layer to layer."""
    places = itertools.count()

    def input_range():
        size = 1.5 ** (next(places) // layers_in_a_range % 7)
        return -0.5 * size, 0.3 + 0.4 * size

    return MAKERS[name](input_range=input_range)


EXPERTS = r"\.w[123]\.weight"
PROJECTIONS = r"(_proj|\.w[123])(\.weight)?$"


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write(model, maker, folder, pattern=PROJECTIONS, shards=1):
    """Save `model` with the weights that match `pattern` quantised, and give its twin.

    The twin is an ordinary model in float32, with the weights that the checkpoint stands for.
    """
    model.save_pretrained(twin_folder := folder.with_name(f"{folder.name}_twin"))
    shutil.copytree(twin_folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    state, stored, layers = load_file(twin_folder / "model.safetensors"), {}, {}
    for key, weight in list(state.items()):
        if not re.search(pattern, key):
            stored[key] = weight
            continue
        tensors, state[key] = maker.pack(weight.float())
        module = key.removesuffix(".weight")
        layers[module] = {role: tensor.to(DEVICE) for role, tensor in tensors.items()}
        for role, tensor in tensors.items():
            name = f"{module}.{role}" if module != key else key + role.removeprefix("weight")
            stored[name] = tensor.contiguous()
    save_file({k: v.contiguous() for k, v in state.items()}, twin_folder / "model.safetensors")
    edit_config(folder, quantization_config=maker.settings)
    _save(stored, folder, shards)
    twin = type(model).from_pretrained(twin_folder, dtype=torch.float32).to(DEVICE)
    for name, module in twin.named_modules():
        if maker.round and name in layers:
            module.forward = partial(_rounded_linear, maker, layers[name], module)
    return twin


def by_bitsandbytes(original, folder, dtype, kind="nf4", nested=True):
    """`original` as transformers itself quantises it."""
    library("bitsandbytes")
    original.save_pretrained(folder)
    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **settings)
    options = {"quantization_config": config, "dtype": dtype, "device_map": DEVICE}
    model = type(original).from_pretrained(folder, **options)
    for module in model.modules():  # Some CPUs have a layout of their own, which no GPU has.
        module.support_avx512bf16_for_cpu = False
    return model


def _rounded_linear(maker, tensors, module, x):
    return F.linear(maker.round(tensors, x), module.weight, module.bias)


def _save(tensors, folder, shards):
    """The tensors of one layer lie in several shards."""
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors")
    files = {key: f"model-{index % shards}.safetensors" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: t for key, t in tensors.items() if files[key] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
