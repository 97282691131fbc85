"""What transformers and accelerate leave on a model in order to train it."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import nn

from ntcompile._compat import dynamo

_FLAG, _HANDLES = "gradient_checkpointing", "_require_grads_hooks"
# Each turn of a trainer sets these anew.
ATTRIBUTES = frozenset([_FLAG, _HANDLES, "_require_grads_hook", "_gradient_checkpointing_func"])


def is_gradient_hook(hook: Any) -> bool:
    """That of `enable_input_require_grads`, which changes no value."""
    name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return name == ("transformers.modeling_utils", "make_inputs_require_grads")


def uncompiled(forward: Any) -> Any:
    """What `torch.compile` was given. What `torch.compiler.disable` made stays as it is."""
    is_disabled = getattr(forward, "_torchdynamo_disable", False)
    return forward if is_disabled else dynamo.uncompiled(forward)


def is_unfit_for_eager(module: nn.Module) -> bool:
    """It would compile each size, or checkpoint, for which older versions drop the cache."""
    own = vars(module)
    is_compiled = "forward" in own and uncompiled(own["forward"]) is not own["forward"]
    checkpoints = module.training and own.get(_FLAG, False)
    return is_compiled or "_compiled_call_impl" in own or checkpoints


def has_training_aids(module: nn.Module) -> bool:
    """Dynamo also tells a flag that was turned off from one that was never set."""
    own = vars(module)
    if _FLAG in own and (own[_FLAG] or hasattr(type(module), _FLAG)):
        return True
    return bool(hooks := own["_forward_hooks"]) and any(map(is_gradient_hook, hooks.values()))


def remove_training_aids(copy: nn.Module) -> None:
    """From a shallow copy of a module."""
    own = vars(copy)
    if own.pop(_FLAG, None) is not None and not hasattr(type(copy), _FLAG):
        own[_FLAG] = False
    hooks = own["_forward_hooks"]
    if any(map(is_gradient_hook, hooks.values())):
        kept = ((key, hook) for key, hook in hooks.items() if not is_gradient_hook(hook))
        own["_forward_hooks"] = OrderedDict(kept)


def is_being_trained(model: nn.Module) -> bool:
    """Also while a trainer evaluates it."""
    signs = "training", _HANDLES, "_is_accelerate_prepared"
    return any(getattr(model, name, False) for name in signs)
