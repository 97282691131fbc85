"""Turn an application and its config into the plain function that NineToothed compiles.

NineToothed needs a fixed list of tensors, and does not fold constants. So that one application can
serve every variant of a kernel, this pass replaces `config.field` and absent operands by their
values, drops the branches that they rule out, unrolls loops over tuples, and inlines helpers.
A helper may be a generator: the body of the loop over it takes the place of each `yield`.
An object in the config may bring its own methods, and operands and variables as `Symbol`s.
What it cannot translate with Python's meaning, it refuses with a `SyntaxError`.
"""

from __future__ import annotations

import ast
import builtins
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import ninetoothed.language

from ntcompile.runtime.codegen import define
from ntcompile.runtime.config import Config

_STATEMENTS = (
    ast.Assign,
    ast.AugAssign,
    ast.Expr,
    ast.For,
    ast.If,
    ast.Pass,
    ast.Return,
    ast.While,
)
_EXPRESSIONS = (
    ast.Attribute, ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.IfExp,
    ast.List, ast.Name, ast.Slice, ast.Subscript, ast.Tuple, ast.UnaryOp, ast.Yield,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A name in the generated function: an operand, which has a shape, or else a variable."""

    name: str
    shape: str = ""


def specialise(
    application: Callable[..., None], name: str, config: Config, operands: Collection[str]
) -> Callable[..., None]:
    """`application` as a function of the `operands` that are present, in its own order."""
    _, *parameters = inspect.signature(application).parameters
    present = list(operands)
    arguments = [ast.Name(p) if p in operands else ast.Constant(None) for p in parameters]
    body: list[ast.stmt] = []
    _Scope(application, "", present, itertools.count(), body).call([_constant(config), *arguments])

    statements = ast.unparse(ast.fix_missing_locations(ast.Module(body, [])))
    source = f"def {name}({', '.join(present)}):\n{textwrap.indent(statements, '    ')}\n"
    filename = f"<{name} {hashlib.sha256(source.encode()).hexdigest()}>"
    return define(name, source, filename, {"ntl": ninetoothed.language})


@functools.cache
def _parse(function: Callable[..., Any]) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def _constant(value: Any) -> ast.expr:
    return ast.Name(value.name, ast.Load()) if isinstance(value, Symbol) else ast.Constant(value)


def _all_constant(*nodes: ast.expr) -> bool:
    return all(isinstance(node, ast.Constant) for node in nodes)


def _is_switch(node: ast.expr) -> bool:
    """Whether `node` is None, a bool or an object, none of which a variable can hold."""
    return isinstance(node, ast.Constant) and type(node.value) not in (int, float, str)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


class _Scope(ast.NodeTransformer):
    """One call of a function, whose statements are appended to `body` as they are visited."""

    def __init__(
        self,
        function: Callable[..., Any],
        prefix: str,
        operands: Collection[str],
        counter: Iterator[int],
        body: list[ast.stmt],
    ) -> None:
        self.function, self.definition = function, copy.deepcopy(_parse(function))
        self.globals = function.__globals__
        self.operands, self.counter, self.body = operands, counter, body
        self.prefix = prefix
        self.assigned = {
            node.id
            for node in ast.walk(self.definition)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        # The names that stand for a constant, an operand or a caller's variable.
        self.bound: dict[str, ast.expr] = {}
        # The names that have a value here, and those that had one before the run-time block began.
        self.defined: set[str] = set()
        self.outer: set[str] = set()
        # The names that were constants in a run-time block, which may not have run.
        self.lost: set[str] = set()
        self.statement: Any = self.definition
        self.result: ast.expr | None = None
        # In a generator, the statements that the caller runs for a value.
        self.loop_body: Callable[[ast.expr], list[ast.stmt]] | None = None

    def refuse(self, problem: str) -> NoReturn:
        code = self.function.__code__
        line = code.co_firstlineno + self.statement.lineno - 1
        raise SyntaxError(f"{code.co_name} {problem}", (code.co_filename, line, None, None))

    def call(self, arguments: list[Any], keywords: dict[Any, ast.expr] | None = None) -> ast.expr:
        self.check_syntax()
        try:
            given = inspect.signature(self.function).bind(*arguments, **keywords or {})
        except TypeError as error:
            self.refuse(f"is called with the wrong arguments: {error}")
        given.apply_defaults()
        for name, value in given.arguments.items():
            argument = value if isinstance(value, ast.expr) else _constant(value)
            # A generator copies a variable, since the loop over it may change that.
            atoms = ast.Constant if self.loop_body else (ast.Name, ast.Constant)
            # A tuple stays one, so that it can index an operand along several dimensions.
            items = argument.elts if isinstance(argument, ast.Tuple) else [argument]
            is_atom = all(isinstance(item, atoms) for item in items) and name not in self.assigned
            # An operand stays itself, so that the helper can index it or store to it.
            if is_atom or self.is_operand(argument) or _is_switch(argument):
                self.bound[name] = argument
            else:
                self.assigned.add(name)
                self.body.append(ast.Assign([ast.Name(self.prefix + name, ast.Store())], argument))
            self.defined.add(name)
        self.emit(self.definition.body)
        return self.result or ast.Constant(None)

    def check_syntax(self) -> None:
        if self.function.__closure__ or self.definition.args.vararg or self.definition.args.kwarg:
            self.refuse("is a closure, or has a starred parameter")
        for node in (node for statement in self.definition.body for node in ast.walk(statement)):
            known = isinstance(node, (*_STATEMENTS, *_EXPRESSIONS))
            if isinstance(node, (ast.stmt, ast.expr)) and not known:
                self.statement = node
                self.refuse(f"uses Python's {type(node).__name__}, which a kernel cannot")

    def is_operand(self, node: ast.expr | None) -> bool:
        return isinstance(node, ast.Name) and node.id in self.operands

    def emit(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.result is not None:
                return
            self.statement = statement
            if isinstance(statement, (ast.For, ast.While)) and statement.orelse:
                self.refuse("has a loop with an `else`")
            getattr(self, f"emit_{type(statement).__name__}")(statement)

    def emit_Pass(self, _: ast.Pass) -> None:
        pass

    def emit_Return(self, statement: ast.Return) -> None:
        self.result = self.visit(statement.value or ast.Constant(None))

    def emit_Expr(self, statement: ast.Expr) -> None:
        if isinstance(statement.value, ast.Yield) and statement.value.value and self.loop_body:
            self.body += self.loop_body(self.visit(statement.value.value))
        elif not _all_constant(value := self.visit(statement.value)):
            self.body.append(ast.Expr(value))

    def emit_Assign(self, statement: ast.Assign) -> None:
        if len(statement.targets) > 1:
            self.refuse("chains assignments")
        self.assign(statement.targets[0], self.visit(statement.value))

    def assign(self, target: ast.expr, value: ast.expr) -> None:
        if assignment := self.assignment(target, value):
            self.body.append(ast.Assign([assignment[0]], assignment[1]))

    def assignment(self, target: ast.expr, value: ast.expr) -> tuple[ast.expr, ast.expr] | None:
        """What is left to assign at run time. A name for None or a switch is known now."""
        if isinstance(target, ast.Name) and self.is_operand(self.bound.get(target.id)):
            return self.visit(target), value
        if isinstance(target, ast.Attribute) and isinstance(self.resolve(target), Symbol):
            return ast.Name(self.resolve(target).name, ast.Store()), value
        if isinstance(target, ast.Name) and _is_switch(value):
            self.rebind(target.id, value)
            return None
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            if len(target.elts) != len(value.elts):
                self.refuse(f"unpacks {len(value.elts)} values into {len(target.elts)} names")
            pairs = [pair for pair in map(self.assignment, target.elts, value.elts) if pair]
            if any(self.is_store(left) for left, _ in pairs):
                self.refuse("stores by unpacking")
            targets, values = [left for left, _ in pairs], [right for _, right in pairs]
            return (ast.Tuple(targets, ast.Store()), ast.Tuple(values)) if pairs else None
        is_element = isinstance(target, ast.Subscript)
        return self.visit(target) if is_element else self.variable(target), value

    def is_store(self, target: ast.expr) -> bool:
        return self.is_operand(target) or isinstance(target, ast.Subscript)

    def variable(self, target: ast.expr) -> ast.expr:
        """`target` as one or more variables of the kernel."""
        if isinstance(target, ast.Tuple):
            return ast.Tuple([self.variable(item) for item in target.elts], ast.Store())
        if not isinstance(target, ast.Name) or self.is_operand(self.bound.get(target.id)):
            self.refuse(f"cannot assign to `{ast.unparse(target)}` in this way")
        self.rebind(target.id, None)
        return ast.Name(self.prefix + target.id, ast.Store())

    def rebind(self, name: str, value: ast.expr | None) -> None:
        """Let `name` stand for `value`, or for a variable if that is None."""
        before = self.bound.pop(name, None)
        if name in self.outer and (before and ast.dump(before)) != (value and ast.dump(value)):
            self.refuse(f"changes `{name}`, a compile-time value, under run-time control")
        if value is not None:
            self.bound[name] = value
        self.defined.add(name)
        self.lost.discard(name)

    def emit_AugAssign(self, statement: Any) -> None:
        if not isinstance(statement.target, ast.Name) or statement.target.id in self.bound:
            self.refuse(f"updates `{ast.unparse(statement.target)}`, which is no variable")
        self.body.append(self.generic_visit(statement))  # type: ignore[arg-type]

    def emit_For(self, statement: Any) -> None:
        if isinstance(statement.iter, ast.Tuple):
            self.unroll(statement, [self.visit(value) for value in statement.iter.elts])
        elif isinstance(values := self.resolve(statement.iter), tuple):
            self.unroll(statement, list(map(_constant, values)))
        elif inspect.isgeneratorfunction(self.helper_of(statement.iter)):

            def loop_body(value: ast.expr) -> list[ast.stmt]:
                return self.nested(copy.deepcopy(statement.body), (statement.target, value))

            self.inline(statement.iter, self.body, loop_body)
        else:
            steps, target = self.visit(statement.iter), self.variable(statement.target)
            self.body.append(ast.For(target, steps, self.nested(statement.body), []))

    def unroll(self, statement: Any, values: list[ast.expr]) -> None:
        fixed = all(_all_constant(value) or self.is_operand(value) for value in values)
        if not (fixed and isinstance(statement.target, ast.Name)):
            self.refuse("unrolls a loop over other things than constants and operands")
        for value in values:
            self.rebind(statement.target.id, value)
            self.emit(copy.deepcopy(statement.body))

    def emit_While(self, statement: ast.While) -> None:
        emitted, test = len(self.body), self.visit(statement.test)
        if len(self.body) > emitted:
            self.refuse("calls a helper in the condition of a `while`")
        self.body.append(ast.While(test, self.nested(statement.body), []))

    def emit_If(self, statement: ast.If) -> None:
        test = self.visit(statement.test)
        if isinstance(test, ast.Constant):
            self.emit(statement.body if test.value else statement.orelse)
        else:
            body = self.nested(statement.body)
            self.body.append(ast.If(test, body, statement.orelse and self.nested(statement.orelse)))

    def nested(
        self, statements: list[ast.stmt], first: tuple[ast.expr, ast.expr] | None = None
    ) -> list[ast.stmt]:
        """A block that runs any number of times. It may begin with an assignment."""
        body, outer, lost = self.body, self.outer, set(self.lost)
        self.body, self.outer = [], set(self.defined)
        if first is not None:
            self.assign(*first)
        self.emit(statements)
        if self.result is not None:
            self.refuse("returns under a run-time condition")
        constants = self.bound.keys() - self.outer
        for name in constants:
            del self.bound[name]
        self.lost |= lost | constants
        self.defined -= self.lost
        inner, self.body, self.outer = self.body, body, outer
        return inner or [ast.Pass()]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.bound:
            return copy.copy(self.bound[node.id])
        if node.id in self.lost:
            self.refuse(f"reads `{node.id}`, a compile-time value set under run-time control")
        if node.id in self.assigned:
            return ast.Name(self.prefix + node.id, node.ctx)
        value = self.globals.get(node.id)
        if value is ninetoothed.language:
            return ast.Name("ntl", ast.Load())
        if node.id in self.globals and (value is None or isinstance(value, (int, float, str))):
            return ast.Constant(value)
        if node.id in self.globals or not hasattr(builtins, node.id):
            self.refuse(f"reads `{node.id}`, which is no number, string or variable")
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.value, ast.Constant):
            return _constant(getattr(node.value.value, node.attr))
        return node

    def visit_Yield(self, _: ast.Yield) -> NoReturn:
        self.refuse("yields, other than a value to a `for` loop")

    def resolve(self, node: ast.expr) -> Any:
        """The compile-time object that a dotted name stands for, or None."""
        if isinstance(node, ast.Attribute):
            return getattr(self.resolve(node.value), node.attr, None)
        bound = self.bound.get(node.id) if isinstance(node, ast.Name) else None
        return bound.value if isinstance(bound, ast.Constant) else None

    def helper_of(self, node: ast.expr) -> Any:
        """The function or the method of ours that `node` calls, if any."""
        if isinstance(node, ast.Call) and inspect.ismethod(method := self.resolve(node.func)):
            return method
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return None
        is_local = node.func.id in self.assigned or node.func.id in self.bound
        helper = None if is_local else self.globals.get(node.func.id)
        return helper if inspect.isfunction(helper) else None

    def inline(self, node: ast.Call, body: list[ast.stmt], loop_body: Any = None) -> ast.expr:
        helper = self.helper_of(node)
        arguments = [self.visit(argument) for argument in node.args]
        if inspect.ismethod(helper):
            arguments, helper = [_constant(helper.__self__), *arguments], helper.__func__
        keywords = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        prefix = f"{helper.__name__.strip('_')}{next(self.counter)}_"
        scope = _Scope(helper, prefix, self.operands, self.counter, body)
        scope.loop_body = loop_body
        return scope.call(arguments, keywords)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (helper := self.helper_of(node)) is None:
            return self.generic_visit(node)
        inlined: list[ast.stmt] = []
        result = self.inline(node, inlined)
        # Its statements come before the whole of the caller's, and so before any load in that.
        if node is not getattr(self.statement, "value", None) and any(map(self.stores, inlined)):
            self.refuse(f"calls {helper.__name__}, which stores, within an expression")
        self.body += inlined
        return result

    def stores(self, statement: ast.stmt) -> bool:
        return any(
            (isinstance(node, ast.Assign) and self.is_store(node.targets[0]))
            or (isinstance(node, ast.Attribute) and node.attr.startswith(("store", "atomic_")))
            for node in ast.walk(statement)
        )

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        test = self.visit(node.test)
        if not isinstance(test, ast.Constant):
            self.refuse("needs `ntl.where` for a run-time choice")
        return self.visit(node.body if test.value else node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """`and` and `or` short-circuit on their leading constants."""
        for index, value in enumerate(node.values):
            value = self.visit(value)
            rest = node.values[index + 1 :]
            if not rest:
                break
            if not isinstance(value, ast.Constant):
                return ast.BoolOp(node.op, [value, *map(self.visit, rest)])
            if bool(value.value) == isinstance(node.op, ast.Or):
                break
        return value

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        is_identity_test = isinstance(node.ops[0], (ast.Is, ast.IsNot))
        if _all_constant(node.left, *node.comparators) and not is_identity_test:
            return self.evaluate(node)
        if len(node.ops) > 1:
            self.refuse("chains comparisons")
        if not is_identity_test:
            return node
        if not _is_none(node.comparators[0]):
            self.refuse("uses `is` with something other than None")
        return ast.Constant(_is_none(node.left) == isinstance(node.ops[0], ast.Is))

    def visit_BinOp(self, node: Any) -> ast.expr:
        self.generic_visit(node)
        operands = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return self.evaluate(node) if _all_constant(*operands) else node

    visit_UnaryOp = visit_Subscript = visit_BinOp

    @staticmethod
    def evaluate(node: ast.expr) -> ast.Constant:
        expression = ast.fix_missing_locations(ast.Expression(node))
        return ast.Constant(eval(compile(expression, "<constant>", "eval")))
