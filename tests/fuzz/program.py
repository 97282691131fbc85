"""A program is lines of Python source, so that it can be edited, and printed as a script."""

import ast
import dataclasses
import itertools
import linecache
import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import keystr, tree_leaves_with_path

PRELUDE = Path(__file__).with_name("prelude.py").read_text()
_PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")
_MODULE = "fuzzed_program"
_LOADS = itertools.count()
_USERS_PATTERN = '"ntops.patterns": [users_pattern()]'
_FOOTER = """
if __name__ == "__main__":
    compiled = torch.compile(f, backend="ntops", options=OURS, **OPTIONS)
    for call in range(CALLS):
        got, expected = run(compiled, call), run(f, call)
        tolerance = dict.fromkeys(("atol", "rtol"), torch.finfo(STORED).eps ** 0.5)
        torch.testing.assert_close(got, expected, equal_nan=True, check_stride=True, **tolerance)
"""


def names_in(*lines):
    return set(re.findall(r"\b[A-Za-z]\w*", " ".join(lines)))


def target(line):
    """The name that a line assigns, if it is a plain assignment."""
    return match[1] if (match := re.match(r"(\w+) = ", line)) else None


def results(module, function):
    """Each tensor that the caller ends up with, by a label such as `[0]['gradient'][1]`."""
    leaves = tree_leaves_with_path([module.run(function, call) for call in range(module.CALLS)])
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _block(*lines):
    return "".join(f"    {line}\n" for line in lines)


@dataclasses.dataclass
class Program:
    dtype: str = "float32"
    # Expressions by name. They may depend on `call`, which counts from 0 to `calls`.
    sizes: dict = dataclasses.field(default_factory=dict)
    inputs: dict = dataclasses.field(default_factory=dict)
    calls: int = 1
    # The function: parameters that the caller leaves out, decorators, and one operation a line.
    defaults: dict = dataclasses.field(default_factory=dict)
    decorators: list = dataclasses.field(default_factory=list)
    body: list = dataclasses.field(default_factory=list)
    outputs: list = dataclasses.field(default_factory=list)
    # What the caller does before the call, and between the forward and the backward.
    before: list = dataclasses.field(default_factory=list)
    after: list = dataclasses.field(default_factory=list)
    trained: list = dataclasses.field(default_factory=list)
    # The arguments of `checkpoint`, if the function runs under it, and those of `torch.compile`.
    checkpoint: str | None = None
    options: dict = dataclasses.field(default_factory=dict)
    has_users_pattern: bool = False

    @property
    def source(self):
        inputs, trained = ", ".join(self.inputs), ", ".join(self.trained)
        parameters = ", ".join([*self.inputs, *(f"{k}={v}" for k, v in self.defaults.items())])
        body = [*self.body, f"return [{', '.join(self.outputs)}]"]
        if self.checkpoint is not None:
            call = f"checkpoint.checkpoint(block, {self.checkpoint})"
            body = ["def block():", *_block(*body).splitlines(), f"return {call}"]
        function = "".join(f"@{line}\n" for line in self.decorators) + f"def f({parameters}):\n"
        make = _block(
            *(f"{name} = {value}" for name, value in (self.sizes | self.inputs).items()),
            *self.before,
            *(f"{name}.requires_grad_()" for name in self.trained),
            f"return [{inputs}]",
        )
        run = _block(
            f"[{inputs}] = inputs = make_inputs(call)",
            "outputs = f(*inputs)",
            *self.after,
            f"return dict(output=outputs, input=inputs, gradient=gradients(outputs, [{trained}]))",
        )
        modes = f"@torch.set_grad_enabled({bool(self.trained)})\n"
        if "autograd" in names_in(*self.body):
            modes += "@torch._dynamo.config.patch(trace_autograd_ops=True)\n"
        return "\n\n".join(
            [
                f"DTYPE = STORED = torch.{self.dtype}\nCALLS = {self.calls}\n"
                f"OPTIONS = {self.options}\n"
                f"OURS = {{{_USERS_PATTERN * self.has_users_pattern}}}\n",
                function + _block(*body),
                f"def make_inputs(call):\n{make}",
                f"{modes}def run(f, call):\n{run}",
            ]
        )

    @property
    def script(self):
        return f"{PRELUDE}\n\n{self.source}\n{_FOOTER}"

    def load(self, **replacements):
        """The program as a new module."""
        # Dynamo keeps a module that it imports by its name, so no name is used twice.
        name = f"{_MODULE}_{(number := next(_LOADS))}"
        sys.modules.pop(f"{_MODULE}_{number - 1}", None)
        module = sys.modules[name] = types.ModuleType(name)
        source, file = self.source, f"<{_MODULE}>"
        # Dynamo calls a function that has no source through a wrapper, which users do not get.
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(_PRELUDE_CODE, vars(module))
        exec(compile(source, file, "exec"), vars(module))
        vars(module).update(replacements)
        return module

    def values(self):
        """What each name holds at the end of the first call."""
        module = self.load()
        scope = dict(zip(self.inputs, module.make_inputs(0)))
        with torch.set_grad_enabled(bool(self.trained)):
            lines = [*(f"{k} = {v}" for k, v in self.defaults.items()), *self.body]
            exec("\n".join(lines), vars(module), scope)
        return scope

    def runs_in_eager(self):
        # A checkpoint hides from autograd that a saved tensor was overwritten. Eager is then wrong.
        plain = self.but(checkpoint=None, after=[])
        if self.checkpoint is not None and not plain.runs_in_eager():
            return False
        try:
            module = self.load()
            # These raise where eager would read garbage: on unequal lengths, and at an unset index.
            unset = mock.patch("torch.empty_like", lambda like: torch.full_like(like, 10_000))
            with sdpa_kernel(SDPBackend.MATH), unset:
                for call in range(self.calls):
                    module.run(module.f, call)
            results = [module.run(module.f, call) for call in range(self.calls)]
        except Exception:
            return False
        return all(result["output"] for result in results)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def new_name(self, stem):
        taken = {*self.inputs, *self.defaults, *names_in(*self.body)}
        return next(name for i in range(len(taken) + 1) if (name := f"{stem}{i}") not in taken)


class Writer(ast.NodeTransformer):
    """Appends to a program, and runs what it appends, to give each tensor a line and a name."""

    def __init__(self, program, random):
        self.program, self.random = program, random
        self.scope = vars(program.load()) | {"call": 0}
        for name, size in program.sizes.items():
            self.scope[name] = eval(size, self.scope)
        self.shapes = {}
        # The last fragment's result, which has B * S * D elements.
        self.stream = None

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, stem, expression):
        name = self.program.new_name(stem)
        self.program.inputs[name] = expression
        self.scope[name] = eval(expression, self.scope)
        return name

    def tensor(self, stem, shape, maker="randn", scale=None):
        """A new input. `shape` is like "B, 2, S, E"."""
        scaled = f", scale={scale}" if scale else ""
        name = self.input(stem, f"{maker}({self.random.randrange(1000)}, {shape}{scaled})")
        self.shapes[name] = shape.split(", ")
        return name

    def operand(self, stem, shape):
        """The last fragment's result in this shape, or a new input."""
        if self.stream is None:
            return self.tensor(stem, shape)
        sizes = shape.split(", ")
        unknown = [size for size in sizes if not size.isdigit() and not self.size(size)]
        if len(unknown) > 1:
            self.program.outputs.append(self.stream)
            return self.tensor(stem, shape)
        sizes = [size if size.isdigit() else self.size(size) or "-1" for size in sizes]
        return self.let(f"{self.stream}.reshape({', '.join(sizes)})")

    def size(self, symbol):
        """How the function can read a size from its inputs."""
        holders = [name for name, shape in self.shapes.items() if symbol in shape]
        return f"{holders[0]}.shape[{self.shapes[holders[0]].index(symbol)}]" if holders else None

    def let(self, *spellings):
        """Compute one of these expressions, and return its name."""
        node = self.visit(ast.parse(self.pick(*spellings), mode="eval").body)
        return node.id if isinstance(node, ast.Name) else self._name(node)

    def do(self, *spellings):
        line = self.pick(*spellings)
        self.program.body.append(line)
        exec(line, self.scope)

    def generic_visit(self, node):
        node = super().generic_visit(node)
        is_operation = isinstance(
            node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript
        )
        if is_operation and isinstance(eval(ast.unparse(node), self.scope), torch.Tensor):
            return ast.Name(self._name(node))
        return node

    def _name(self, node):
        name = self.program.new_name("t")
        self.do(f"{name} = {ast.unparse(node)}")
        return name
