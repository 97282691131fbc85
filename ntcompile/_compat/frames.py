"""Step in as Dynamo starts to trace a call of a Python function, and give the call's result."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo import variables
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables.base import AttributeMutationExisting, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._guards import TracingContext
from torch.utils._pytree import tree_map_only

from ntcompile._compat.overrides import patched

# They set a frame up, before its first statement.
_PROLOGUE = ("MAKE_CELL", "COPY_FREE_VARS", "RESUME", "NOP")


class Unknown(Exception):
    """Dynamo has no Python object for a value, or no way to guard it."""


class Frame:
    """A call that Dynamo is about to trace. A tensor in its graph is called a handle."""

    def __init__(self, translator: Any) -> None:
        self._tx = translator
        self.code, self.globals = translator.f_code, translator.f_globals

    def _local(self, name: str) -> Any:
        found = getattr(self._tx, "symbolic_cellvars", {}).get(name)
        found = self._tx.symbolic_locals[name] if found is None else found
        if issubclass(type(found), variables.CellVariable):
            found = self._tx.output.side_effects.load_cell(found)
        return found

    def count_tensors(self, names: Sequence[str]) -> int:
        """Unlike a look at their values, it adds no guard."""
        return sum(_is_tensor(self._local(name)) for name in names)

    def handle(self, name: str) -> Any:
        """That of an argument, or of a variable of an enclosing function."""
        return self._local(name).realize()

    def value(self, name: str) -> Any:
        """A tensor is fake, and a number may be symbolic."""
        return _value_of(self.handle(name))

    def has_changed(self, paths: Iterable[Sequence[tuple[str, Any]]]) -> bool:
        """Whether the trace may have assigned to a step, which the real objects do not show yet."""
        steps = {"cell_contents" if kind == "cell" else name for p in paths for kind, name in p}
        return any(
            isinstance(owner.mutation_type, AttributeMutationExisting) and steps & names.keys()
            for owner, names in self._tx.output.side_effects.store_attr_mutations.items()
        )

    def _source(self, path: Sequence[tuple[str, Any]]) -> Any:
        (kind, name), *steps = path
        if kind == "local":
            source = self.handle(name).source
        elif self.globals is self._tx.output.global_scope:
            source = GlobalSource(name)
        else:
            source = self._tx.get_globals_source_and_value(name)[2]
        if source is None:
            raise Unknown(name)
        for kind, name in steps:
            if kind == "global":
                source = DictGetItemSource(AttrSource(source, "__globals__"), name)
            elif kind == "cell":
                source = GetItemSource(AttrSource(source, "__closure__"), name)
                source = AttrSource(source, "cell_contents")
            else:
                source = AttrSource(source, name)
        return source

    def guard(self, reads: Sequence[tuple[Sequence[tuple[str, Any]], Any]]) -> None:
        """Paths, and what they lead to. A step is a "local", "global", "cell" or "attribute"."""

        def check(value: Any) -> Any:
            if not callable(value):
                return (
                    GuardBuilder.EQUALS_MATCH
                    if isinstance(value, tuple)
                    else GuardBuilder.CONSTANT_MATCH
                )
            return (
                GuardBuilder.CLOSURE_MATCH if hasattr(value, "__code__") else GuardBuilder.ID_MATCH
            )

        for guard in [self._source(path).make_guard(check(value)) for path, value in reads]:
            install_guard(guard)

    def call(self, target: Any, *arguments: Any) -> Any:
        """Add a node to the graph."""
        proxies = tree_map_only(VariableTracker, lambda handle: handle.as_proxy(), arguments)
        result = wrap_fx_proxy(
            self._tx, self._tx.output.create_proxy("call_function", target, proxies, {})
        )
        return result.items if isinstance(result, variables.BaseListVariable) else result

    def prefer_pytorch(self) -> None:
        """If this is transformers' call of fla or the like, trace its own function instead.

        It does the same for an export. Only the library can keep packed sequences apart.
        """
        if not {"torch_function", "is_new_implementation"} <= {*self.code.co_freevars}:
            return
        keywords = self.handle("kwargs").keys_as_python_constant()
        own = inspect.signature(self.value("torch_function")).parameters
        others = (given for name, given in keywords.items() if name not in own)
        if self.value("is_new_implementation") and not any(map(_is_tensor, others)):
            function, arguments = self.handle("torch_function"), self.handle("args").items
            self.finish(function.call_function(self._tx, arguments, keywords))

    def finish(self, result: Any) -> None:
        """Skip the function's body. `result` is a handle, None, or a tuple or a list of these."""
        tx = self._tx
        while tx.instructions[tx.instruction_pointer].opname in _PROLOGUE:
            tx.step()
        tx.push(_variable(result))
        tx.instruction_pointer = [i.opname for i in tx.instructions].index("RETURN_VALUE")


def _is_tensor(variable: Any) -> bool:
    kind = type(variable.unwrap()) if variable.is_realized() else variable.peek_type()
    return issubclass(kind, (variables.TensorVariable, torch.Tensor))


def _variable(result: Any) -> Any:
    if type(result) in (tuple, list):
        kind = variables.TupleVariable if type(result) is tuple else variables.ListVariable
        return kind(list(map(_variable, result)), mutation_type=variables.base.ValueMutationNew())
    return variables.ConstantVariable.create(None) if result is None else result


def _value_of(variable: Any) -> Any:
    kind = type(variable := variable.realize())
    if kind in (variables.TensorVariable, variables.SymNodeVariable):
        return variable.as_proxy().node.meta["example_value"]
    if kind in (variables.TupleVariable, variables.ListVariable):
        return variable.python_type()(map(_value_of, variable.items))
    if isinstance(variable, variables.UserDefinedObjectVariable) and variable.source:
        return variable.value
    try:
        return variable.as_python_constant()
    except NotImplementedError:
        raise Unknown from None


_here = threading.local()
_lock = threading.Lock()
_patch = contextlib.ExitStack()
_users = 0
_run = InstructionTranslatorBase.run


def _intercepted_run(translator: Any) -> None:
    if (handle := interceptor()) is not None and translator.instruction_pointer == 0:
        handle(Frame(translator))
    _run(translator)


def interceptor() -> Any:
    return getattr(_here, "handle", None)


@contextlib.contextmanager
def intercepting(handle: Callable[[Frame], None]) -> Iterator[None]:
    """Show `handle` each call that this thread traces meanwhile."""
    global _users
    with _lock:
        if (_users := _users + 1) == 1:
            _patch.enter_context(patched(InstructionTranslatorBase, run=_intercepted_run))
    earlier, _here.handle = interceptor(), handle
    try:
        yield
    finally:
        _here.handle = earlier
        with _lock:
            if (_users := _users - 1) == 0:
                _patch.close()


def retrace_intercepting(handle: Callable[[Frame], None]) -> NoReturn:
    """From a backend: have Dynamo trace the frame again, until this compile ends in any way."""
    InstructionTranslator.current_tx().speculation_log.clear()
    (stack := contextlib.ExitStack()).enter_context(intercepting(handle))

    def end(*_: Any) -> None:
        stack.close()
        callback_handler.remove_end_callback(end)

    callback_handler.register_end_callback(end)
    raise TensorifyScalarRestartAnalysis


def traced_codes() -> list[Any]:
    """Those of the frame that is being compiled, and of the functions that it calls."""
    return list(dict.fromkeys(TracingContext.get_traced_code() or ()))


def is_plain_tensor(fake: torch.Tensor) -> bool:
    """No subclass, and under no transform."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(fake)
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return type(fake) is torch._subclasses.FakeTensor and not (is_wrapped or is_dual)
