"""x @ dequantised(codes).T, where x may have few rows  ->  x @ ntcompile::dequantize(...).T

The fusion `linear` then takes that weight into the matmul, and nothing is written out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ntcompile._compat.torch import outside_tracing
from ntcompile.fx.checks import require_no_gradients, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.layouts import gather_before, static_shape
from ntcompile.fx.matmuls import MATMULS, Matmul, as_matrix, as_rows
from ntcompile.fx.nodes import BITSANDBYTES_GEMM, argument, aten, calls, dtype, shape, value
from ntcompile.fx.rule import Match, Stage, require, rule
from ntcompile.fx.search import first_input
from ntcompile.fx.sizes import known, static
from ntcompile.ops import Dequantize, Gemm
from ntcompile.ops.declared import PACKED_LINEAR
from ntcompile.ops.devices import runs_on
from ntcompile.ops.gemm.codebooks import BITSANDBYTES_VALUES, Blockwise, Codebook
from ntcompile.ops.gemm.epilogues import Add
from ntcompile.ops.gemm.gemm import FEW_ROWS, Projection
from ntcompile.ops.gemm.integers import Integers, TilePacked
from ntcompile.ops.gemm.scales import Rescaled
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import unflatten
from ntcompile.patterns.dequantize.declared import first_alike
from ntcompile.patterns.dequantize.formula import build_weight, is_made_of_codes, read_formula


def _match(
    matmul: Node,
    operands: Callable[[Editor], tuple[Node, Weight[Node]]],
    few_rows_only: bool = True,
    is_transposed: bool = False,
    bias: Node | None = None,
) -> Match | None:
    rows = shape(matmul)[-1] if is_transposed else math.prod(shape(matmul)[:-1])
    if (few_rows_only and known(rows > FEW_ROWS)) or not known(rows > 0):
        return None
    if not runs_on(value(matmul).device):
        return None
    require_no_gradients(matmul)
    require(all(matmul.kwargs.get(n, 1) == 1 for n in ("alpha", "beta")), "the matmul is scaled")
    require_supported(*matmul.all_input_nodes, floats=False)
    require_supported(matmul)

    def rewrite(edit: Editor) -> None:
        x, weight = operands(edit)
        if known(rows > FEW_ROWS):  # `linear` would leave it.
            projection: Any = Projection(weight, (Add(bias),) if bias else ())
            (result,) = edit.op(Gemm(x=x, projections=(projection,), dtype=dtype(x)))
        else:
            matrix = edit.permute(edit.op(Dequantize(weight=weight, dtype=dtype(x)))[0], (1, 0))
            target = aten.addmm.default if bias else aten.mm.default
            result = edit.call(target, *filter(None, (bias, x, matrix)))
        if is_transposed:
            result = edit.permute(result, (1, 0))
        elif value(matmul).ndim != 2:  # A reshape would hide whose columns a later slice takes.
            result = edit.call(aten.view.default, result, edit.find_sizes(shape(matmul)))
        edit.replace(matmul, result)

    return Match(root=matmul, inputs=matmul.all_input_nodes, rewrite=rewrite)


def _is_quantised(matrix: Node) -> bool:
    is_an_experts = value(matrix).ndim > 2 and gather_before(matrix)
    return value(matrix).is_floating_point() and is_made_of_codes(matrix) and not is_an_experts


def _weight(edit: Editor, matrix: Node, order: tuple[int, int]) -> Weight[Node]:
    sizes = static_shape(matrix)[-2:]
    weight = build_weight(
        edit, read_formula(matrix).map(lambda m: m.reshaped(sizes).permuted(order))
    )
    require(weight.is_quantised, "its codes are not the weight's")
    return weight


def _match_on_the_left(matmul: Node) -> Match | None:
    """`weight @ x.T`"""
    if calls(matmul, aten.addmm) or not known(math.prod(shape(matmul)[:-2]) == 1):
        return None
    matrix, columns = argument(matmul, 0), argument(matmul, 1)
    if not _is_quantised(matrix):
        return None

    def operands(edit: Editor) -> tuple[Node, Weight[Node]]:
        return edit.permute(as_matrix(edit, columns), (1, 0)), _weight(edit, matrix, (0, 1))

    return _match(matmul, operands, is_transposed=True)


@rule("dequantize", Stage.PATTERN, *MATMULS)
def match_formula(node: Node) -> Match | None:
    if (matmul := Matmul.of(node)) is None:
        return None
    if not _is_quantised(matmul.matrix):
        return _match_on_the_left(node)

    def operands(edit: Editor) -> tuple[Node, Weight[Node]]:
        return as_rows(edit, matmul.x), _weight(edit, matmul.matrix, (1, 0))

    return _match(node, operands, bias=matmul.bias)


@rule("dequantize", Stage.PATTERN, PACKED_LINEAR)
def match_declared(matmul: Node) -> Match | None:
    x, tensors, text, is_gradient = (argument(matmul, index) for index in range(4))

    def operands(edit: Editor) -> tuple[Node, Weight[Node]]:
        return as_rows(edit, first_alike(x)), unflatten(tensors, text)[0]

    return None if is_gradient else _match(matmul, operands, few_rows_only=False)


@rule("dequantize", Stage.PATTERN, BITSANDBYTES_GEMM)
def match_bitsandbytes(matmul: Node) -> Match | None:
    x, packed, sizes, scales, block, kind = (argument(matmul, index) for index in range(6))
    names = ("bias", "absmax_8bit", "absmax_code", "absmax_offset")
    bias, codes, table, offset = (argument(matmul, i, name) for i, name in enumerate(names, 6))

    def operands(edit: Editor) -> tuple[Node, Weight[Node]]:
        is_static = all(isinstance(number, int) for number in (*sizes, block))
        require(is_static, "the weight's sizes are dynamic")
        require(sizes[1] % 2 == 0, "the weight's rows do not begin at a byte")
        require(kind in BITSANDBYTES_VALUES, f"its codes are of the type {kind}")
        require(dtype(packed) == torch.uint8, f"its codes are stored as {dtype(packed)}")
        nibbles = Integers(edit.reshape(packed, [sizes[0], sizes[1] // 2]), 4, shifts=(4, 0))
        stored = (scales,) if codes is None else (codes, table, scales, offset)
        codebook = Codebook(nibbles, BITSANDBYTES_VALUES[kind])
        return as_rows(edit, x), Blockwise.of(codebook, sizes, block, edit.reshape, *stored)

    return _match(matmul, operands, few_rows_only=False, bias=bias)


@rule("dequantize", Stage.PATTERN, aten._weight_int8pack_mm.default)
def match_int8(matmul: Node) -> Match | None:
    def operands(edit: Editor) -> tuple[Node, Weight[Node]]:
        codes, scales = argument(matmul, 1), argument(matmul, 2)
        scales = edit.reshape(scales, [static_shape(codes)[0], 1])
        return first_input(matmul), Rescaled(Integers(codes, signed=True), "mul", scales, 1, 0)

    return _match(matmul, operands)


@functools.cache
def _packs_as_we_read(device: torch.device, depth: int) -> bool:
    """The layout is PyTorch's own affair, and another release may change it."""
    with outside_tracing():
        codes = torch.randint(16, (16, 256), generator=torch.Generator("cpu"), device="cpu")
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(device, torch.uint8)
        words = aten._convert_weight_to_int4pack(pairs, 2 * depth).cpu()
        return torch.equal(TilePacked(words, depth=depth).reference(), codes.float())


def _unpadded(x: Node, multiple: int) -> Node:
    """torchao pads x with zeros to the width of its padded weight."""
    if calls(x, aten.constant_pad_nd) and argument(x, 2, "value", 0) == 0:
        before, after, *others = argument(x, 1)
        width = static(shape(first_input(x))[1])
        if before == 0 and not any(others) and width and width % multiple == 0 and after >= 0:
            return first_input(x)
    return x


@rule("dequantize", Stage.PATTERN, aten._weight_int4pack_mm.default)
def match_int4(matmul: Node) -> Match | None:
    def operands(edit: Editor) -> tuple[Node, Weight[Node]]:
        x, words, group, pairs = (argument(matmul, index) for index in range(4))
        _, tiles, lanes, depth = static_shape(words)
        is_known = lanes == 32 and _packs_as_we_read(value(words).device, depth)
        require(is_known, "this PyTorch packs 4-bit weights in a layout that is new to us")
        require(isinstance(group, int), "the weight's sizes are dynamic")
        x = _unpadded(x, 32 * depth)
        width = static(shape(x)[1]) or 32 * depth * tiles
        words = edit.call(aten.slice.Tensor, words, 1, 0, width // (32 * depth))
        by_row = edit.permute(pairs, (2, 1, 0))
        weight = Rescaled(TilePacked(words, depth=depth), "sub", 8.0)
        for index, operation in enumerate(("mul", "add")):
            operand = edit.call(aten.select.int, by_row, 0, index)
            weight = Rescaled(weight, operation, operand, 1, group)
        return x, weight

    # PyTorch's kernel reads the weight again for every few rows. Ours read it once.
    return _match(matmul, operands, few_rows_only=False)
