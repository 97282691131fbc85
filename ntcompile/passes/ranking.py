"""What becomes of a match whose best candidate is a library call."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node, map_arg

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import calls, is_tensor, shape, value
from ntcompile.fx.rule import Rule, require
from ntcompile.fx.sizes import may_guard_on, static
from ntcompile.lowerings.attention.library import why_faster
from ntcompile.ops import OPS, Sdpa
from ntcompile.runtime import library_reason
from ntcompile.runtime.device import device_info


def example_call(node: Node) -> Any:
    """The call that `node` makes of one of our ops, on fake tensors."""
    return OPS[node.target].from_arguments(map_arg(node.args, value))


def _is_symbolic(node: Node) -> bool:
    tensors = filter(is_tensor, node.all_input_nodes)
    return any(static(size) is None for tensor in tensors for size in shape(tensor))


def _guard_on_who_draws(call: Sdpa[Any]) -> None:
    """PyTorch's kernel draws another dropout mask than ours, and a checkpoint's two graphs may be
    compiled at different examples. So each call's own sizes must choose between the two.
    """
    gpu = device_info(call.query.device)
    if not gpu.interpreted and all(map(may_guard_on, (*call.query.shape, *call.key.shape))):
        why_faster(gpu, call)


def settle(rule: Rule, edit: Editor) -> str | None:
    """Decline a rewrite that Inductor would run as fast, or say why a library runs its example.

    With symbolic sizes the op stays, and each call takes the best candidate for its real ones.
    """
    if not rule.is_reported:
        return None
    nodes = [node for node in edit.added if calls(node, *OPS)]
    for node in nodes:
        call = example_call(node)
        if isinstance(call, Sdpa):  # Its statistics go again if no backward reads them.
            call = dataclasses.replace(call, keep_statistics=value(edit.place).requires_grad)
            if call.dropout:
                _guard_on_who_draws(call)
        if (reason := library_reason(call)) is not None:
            require(_is_symbolic(node) and library_reason(call, inside_op=True), reason)
            return f"{reason}; other sizes may run the kernel"
    return None
