"""Turn an application and its config into the plain function that NineToothed compiles.

NineToothed needs a fixed list of tensors, and does not fold constants. So that one application can
serve every variant of a kernel, this pass replaces `config.field` and absent operands by their
values, drops the branches that they rule out, unrolls loops over tuples, and inlines helpers.
"""

from __future__ import annotations

import ast
import copy
import functools
import hashlib
import inspect
import itertools
import linecache
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import Any

import ninetoothed.language

from ntcompile.runtime.config import Config


def specialise(
    application: Callable[..., None], name: str, config: Config, operands: Collection[str]
) -> Callable[..., None]:
    """`application` as a function of the `operands` that are present, in its own order."""
    _, *parameters = inspect.signature(application).parameters
    present = [parameter for parameter in parameters if parameter in operands]
    arguments = [ast.Name(p) if p in operands else ast.Constant(None) for p in parameters]
    body: list[ast.stmt] = []
    _Scope(application, "", present, itertools.count(), body).call([_constant(config), *arguments])

    statements = ast.unparse(ast.fix_missing_locations(ast.Module(body, [])))
    source = f"def {name}({', '.join(present)}):\n{textwrap.indent(statements, '    ')}\n"
    filename = f"<{name} {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"ntl": ninetoothed.language}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


@functools.cache
def _parse(function: Callable[..., Any]) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def _constant(value: Any) -> ast.Constant:
    return ast.Constant(value)


def _all_constant(*nodes: ast.expr) -> bool:
    return all(isinstance(node, ast.Constant) for node in nodes)


def _is_switch(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and (node.value is None or isinstance(node.value, bool))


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
        self.definition = copy.deepcopy(_parse(function))
        self.globals = function.__globals__
        self.operands, self.counter, self.body = operands, counter, body
        self.prefix = prefix
        self.assigned = {
            node.id
            for node in ast.walk(self.definition)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        self.bound: dict[str, ast.expr] = {}
        self.result: ast.expr | None = None

    def call(self, arguments: list[Any]) -> ast.expr:
        for parameter, argument in zip(self.definition.args.args, arguments, strict=True):
            # An operand stays itself, so that the helper can index it or store to it.
            is_operand = isinstance(argument, ast.Name) and argument.id in self.operands
            is_atom = isinstance(argument, (ast.Name, ast.Constant))
            if (
                is_operand
                or _is_switch(argument)
                or (is_atom and parameter.arg not in self.assigned)
            ):
                self.bound[parameter.arg] = argument
            else:
                self.assigned.add(parameter.arg)
                local = ast.Name(self.prefix + parameter.arg, ast.Store())
                self.body.append(ast.Assign([local], argument))
        self.emit(self.definition.body)
        return self.result or ast.Constant(None)

    def emit(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.result is not None:
                return
            if isinstance(statement, ast.Return):
                self.result = self.visit(statement.value or ast.Constant(None))
            elif isinstance(statement, ast.If):
                self.emit_if(statement)
            elif isinstance(statement, ast.For):
                self.emit_for(statement)
            else:
                self.emit_simple(self.visit(statement))

    def emit_simple(self, statement: Any) -> None:
        if isinstance(statement, ast.Expr) and _all_constant(statement.value):
            return
        # A name for None or for a switch is known now, and is no variable of the kernel.
        if isinstance(statement, ast.Assign) and _is_switch(statement.value):
            name = ast.unparse(statement.targets[0]).removeprefix(self.prefix)
            self.bound[name] = statement.value
        else:
            self.body.append(statement)

    def emit_for(self, statement: Any) -> None:
        if isinstance(statement.iter, ast.Tuple):
            for value in statement.iter.elts:
                self.bound[statement.target.id] = self.visit(value)
                self.emit(copy.deepcopy(statement.body))
        else:
            target, steps = self.visit(statement.target), self.visit(statement.iter)
            self.body.append(ast.For(target, steps, self.nested(statement.body), []))

    def emit_if(self, statement: ast.If) -> None:
        test = self.visit(statement.test)
        if isinstance(test, ast.Constant):
            self.emit(statement.body if test.value else statement.orelse)
        else:
            self.body.append(
                ast.If(test, self.nested(statement.body), self.nested(statement.orelse))
            )

    def nested(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        outer, self.body = self.body, []
        self.emit(statements)
        if self.result is not None:
            raise SyntaxError(f"{self.definition.name} returns under a run-time condition")
        inner, self.body = self.body, outer
        return inner

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.bound:
            return copy.copy(self.bound[node.id])
        if node.id in self.assigned:
            return ast.Name(self.prefix + node.id, node.ctx)
        value = self.globals.get(node.id)
        return ast.Constant(value) if isinstance(value, (int, float, str)) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.value, ast.Constant):
            return _constant(getattr(node.value.value, node.attr))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        helper = self.globals.get(node.func.id) if isinstance(node.func, ast.Name) else None
        if not inspect.isfunction(helper):
            return self.generic_visit(node)
        arguments = [self.visit(argument) for argument in node.args]
        prefix = f"{helper.__name__.strip('_')}{next(self.counter)}_"
        return _Scope(helper, prefix, self.operands, self.counter, self.body).call(arguments)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        test = self.visit(node.test)
        if not isinstance(test, ast.Constant):
            raise SyntaxError(f"{self.definition.name} needs `ntl.where` for a run-time choice")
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
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):  # Applications compare with None only.
            is_none = isinstance(node.left, ast.Constant) and node.left.value is None
            return ast.Constant(is_none == isinstance(node.ops[0], ast.Is))
        return self.evaluate(node) if _all_constant(node.left, *node.comparators) else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return self.evaluate(node) if _all_constant(node.operand) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return self.evaluate(node) if _all_constant(node.left, node.right) else node

    @staticmethod
    def evaluate(node: ast.expr) -> ast.Constant:
        return ast.Constant(eval(ast.unparse(node)))
