"""Dynamo's guards on a graph, as the source of a function that another process can run.

Dynamo's own guards hold the addresses of objects. This function returns what they look at instead,
which we call facts. A graph serves any call that has the facts of the one that it was traced for.
"""

from __future__ import annotations

import builtins
import copy
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import _get_closure_vars
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, is_concrete_int

# Given the traced function's arguments by name: the facts, and the graph's arguments.
Reader = Callable[[dict[str, Any]], tuple[list[Any], list[Any]]]


class NotPortable(Exception):
    """It depends on something that another process cannot recognise."""


# For each type of guard, its facts about the value `{0}`.
_FACTS = {
    name: facts
    for names, facts in {
        "TYPE_MATCH": "type({0})",
        "ID_MATCH BUILTIN_MATCH CLASS_MATCH FUNCTION_MATCH MODULE_MATCH": "type({0}), {0}",
        "BOOL_MATCH CONSTANT_MATCH EQUALS_MATCH NONE_MATCH": "type({0}), snapshot({0})",
        "CLOSURE_MATCH": "code_of({0})",
        "NOT_NONE_MATCH": "{0} is None",
        "SEQUENCE_LENGTH": "type({0}), len({0})",
        "DICT_KEYS_MATCH MAPPING_KEYS_CHECK": "tuple({0})",
        "DICT_VERSION": "tuple({0}.items())",
        "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS": "{key!r} in {0}",
        "HASATTR": "hasattr({0}, {attr!r})",
        "NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in object.__getattribute__({0}, '__dict__')",
        "DUPLICATE_INPUT": "{0} is {source_b}",
        "TENSOR_MATCH": "kind_of({0})",
        "TENSOR_SUBCLASS_METADATA_MATCH": "{0}.__tensor_flatten__()[1]",
    }.items()
    for name in names.split()
}
# The process's state is always read. Like Dynamo, this leaves it to the caller to look for hooks.
_WITHOUT_FACTS = {
    *("SHAPE_ENV", "GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE"),
    *("TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "EMPTY_NN_MODULE_HOOKS_DICT"),
}
_GLOBAL = re.compile(r"G\['(\w+)'\]")
_COPY_OF_DICT = re.compile(r"dict\((\w+\.__dict__)\)")


def _snapshot(value: Any) -> Any:
    return copy.deepcopy(value) if type(value) in (list, set, dict) else value


def _code_of(function: Any) -> Any:
    is_trusted = not hasattr(function, "_dynamo_marked_constant")
    if not (is_trusted or function.__module__.startswith("torch.")):
        raise NotPortable(f"the result of {function.__name__} is assumed to be constant")
    return getattr(function, "__code__", function)


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    # Inductor assumes that a weight is aligned if it was so at first.
    offset = tensor.data_ptr() % 16 if type(tensor) in (Tensor, torch.nn.Parameter) else None
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, keys, offset


def _process_state() -> list[Any]:
    modes = torch.overrides._get_current_function_mode_stack()
    state = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()  # type: ignore[attr-defined]
    return [state, torch.utils._device.CURRENT_DEVICE, *map(type, modes)]


def _module(name: str) -> Any:
    """Importing a module of the user's might change the model."""
    is_library = name.startswith(("torch.", "transformers."))
    return sys.modules.get(name) or (importlib.import_module(name) if is_library else None)


class _Writer:
    """Each value is fetched once, into a variable."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope = scope
        self.variables: dict[str, str] = {}

    def _global(self, found: re.Match[str]) -> str:
        if found[1].startswith("__import_"):
            return f"module({self.scope[found[1]].__name__!r})"
        if found[1].startswith("__builtins_dict__"):
            return "builtins"
        if found[1].startswith("___"):
            raise NotPortable("it calls a function that belongs to no module")
        return found[0]

    def variable(self, source: Any) -> str:
        text, base = source.name, getattr(source, "base", None)
        if hasattr(base, "name") and base.name in text:  # type: ignore[union-attr]
            if base.name == text:  # type: ignore[union-attr]
                return self.variable(base)
            text = text.replace(base.name, self.variable(base))  # type: ignore[union-attr]
        text = _GLOBAL.sub(self._global, _COPY_OF_DICT.sub(r"\1", text))
        return self.variables.setdefault(text, f"v{len(self.variables)}")

    def is_of_a_named_tuple(self, source: Any) -> bool:
        """Python writes its `__new__`, in a scope of its own that nobody changes."""
        scopes = [self.scope[name] for name in _GLOBAL.findall(source.name) if "unnamed" in name]
        return any(scope.get("__name__", "").startswith("namedtuple_") for scope in scopes)

    def facts(self, guard: Any) -> str:
        kind, source = guard.create_fn_name(), guard.originating_source
        details = dict(getattr(guard.create_fn, "keywords", {}))
        if kind not in _FACTS or type(details.get("key", "")) not in (str, int):
            raise NotPortable(f"Dynamo guards {guard.name} with {kind}")
        if kind == "HASATTR" and "attr" not in details:  # torch 2.11 names the attribute's source.
            source = source if hasattr(source, "member") else source.base
            source, details["attr"] = source.base, source.member
        if "source_b" in details:
            details["source_b"] = self.variable(details["source_b"])
        return _FACTS[kind].format(self.variable(source), **details)

    def layouts(self, shape_env: Any) -> list[str]:
        """The conditions on dynamic sizes, and the static ones themselves."""
        facts, dynamic = [], []
        for tracked in shape_env.tracked_fakes:
            if isinstance(fake := tracked.fake, Tensor) and all(
                map(is_concrete_int, (*fake.shape, *fake.stride(), fake.storage_offset()))
            ):
                facts.append("{0}.shape, {0}.stride()".format(self.variable(tracked.source)))
            else:
                dynamic.append(tracked)
                facts += [f"{self.variable(tracked.source)}.ndim"] * isinstance(fake, Tensor)
        return facts + shape_env.produce_guards(
            [tracked.fake for tracked in dynamic],
            [tracked.source for tracked in dynamic],
            input_contexts=[tracked.symbolic_context for tracked in dynamic],
            source_ref=self.variable,
            ignore_static=False,
        )


def write_reader(sources: list[Any], scope: dict[str, Any]) -> str:
    """For the graph that a backend has just compiled. `scope` is the traced function's globals."""
    context, writer = TracingContext.get(), _Writer(scope)
    facts = [
        writer.facts(guard)
        for guard in context.guards_context.dynamo_guards
        if guard.create_fn_name() not in _WITHOUT_FACTS
        and not writer.is_of_a_named_tuple(guard.originating_source)
    ]
    facts += writer.layouts(context.fake_mode.shape_env)  # type: ignore[union-attr]
    # Dynamo does not guard all the code that it traces, such as a method that `super` finds.
    files = {code.co_filename for code in context.traced_code}
    facts += [
        f"module({name!r})"
        for name, loaded in list(sys.modules.items())
        if getattr(loaded, "__dict__", {}).get("__file__") in files
        and loaded.__name__ == name
        and not name.startswith("torch.")
    ]
    arguments = list(map(writer.variable, sources))
    lines = [f"{variable} = {text}" for text, variable in writer.variables.items()]
    lines.append(f"return [{', '.join(dict.fromkeys(facts))}], [{', '.join(arguments)}]")
    return "\n    ".join(["def read(L):", *lines])


def load_reader(source: str, scope: dict[str, Any]) -> Reader:
    """It may raise anything for a call that is unlike the traced one."""
    names: dict[str, Any] = {**SYMPY_INTERP, **_get_closure_vars(), "G": scope}
    names |= {"builtins": vars(builtins), "module": _module, "snapshot": _snapshot}
    names |= {"code_of": _code_of, "kind_of": _kind_of}
    exec(compile(source, "<guards>", "exec"), names)

    def read(arguments: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        with torch._C.DisableTorchFunction():
            facts, inputs = names["read"](arguments)
        return facts + _process_state(), inputs

    return read


def argument_sources(module: GraphModule) -> list[Any]:
    """Where Dynamo finds each argument. A source's `name` is an expression."""
    return [node.meta["grapharg"].source for node in module.graph.find_nodes(op="placeholder")]


def dynamic_sizes(module: GraphModule) -> list[tuple[str, int, int]]:
    """Each one's symbol, its place among the arguments, and its present value."""
    return [
        (str(size.node.expr), place, size.node.hint)
        for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if isinstance(size := node.meta.get("example_value"), torch.SymInt)
    ]
