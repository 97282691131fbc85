"""What a CUDA graph does, on a CPU.

Recording changes no tensor, and may not read one back. A replay runs no Python of the recorded
function: it repeats the operators, on the memory that their operands had at the time.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Tape(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        is_plain = isinstance(operator, torch._ops.OpOverload)
        for parameter, value in zip(operator._schema.arguments if is_plain else (), args):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operator(*args, **kwargs)
        if not (is_plain and operator.is_view):
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            self.calls.append((operator, args, kwargs, tree_leaves(outputs)))
        return result


class StandIn:
    """`record` takes the place of the CUDA recorder."""

    def __init__(self):
        self.recordings = self.replays = 0

    def record(self, launch):
        tape = _Tape()
        try:
            with tape:
                launch()
        finally:
            for tensor, before in reversed(tape.overwritten):
                tensor.copy_(before)
        self.recordings += 1
        calls = tape.calls

        def replay():
            self.replays += 1
            with torch.autocast("cpu", enabled=False):
                for operator, args, kwargs, outputs in calls:
                    for output, result in zip(outputs, tree_leaves(operator(*args, **kwargs))):
                        if output is not None and output.data_ptr() != result.data_ptr():
                            output.copy_(result)

        return replay
