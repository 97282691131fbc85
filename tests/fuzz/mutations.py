"""Changes that know nothing of the patterns. Each edits a program in place.

A mutation may raise, or make a program that eager rejects. Another one is then drawn.
"""

import ast
import contextlib
import copy
import re
from random import Random

import torch

from fuzz import fragments
from fuzz.program import names_in, target
from fuzz.reference import Reference

MUTATIONS = {}
_NUMBER = r"(?<![\w.])-?\d+(?:\.\d+)?(?:e-?\d+)?(?![\w.])"
_SIBLINGS = [
    (" + ", " - ", " * ", " / "),
    (" < ", " <= ", " > ", " >= ", " != ", " == "),
    (" & ", " | "),
    ("rsqrt(", "sqrt(", "reciprocal("),
    (".mean(", ".sum(", ".amax("),
    (".softmax(", ".log_softmax(", ".cumsum("),
    ("silu(", "gelu(", "relu(", "sigmoid(", "tanh("),
    (".tril(", ".triu("),
    ("True", "False"),
    ("-math.inf", "math.inf", "math.nan", "0.0", "-3.0"),
    ("WIDE", "HALF"),
    (".mT", ""),
    ("= -", "= "),
    ("index_copy_", "index_add_", "index_copy"),
]
_IN_PLACE = (
    "{0}.mul_(2)",
    "{0}.add_({1})",
    "{0}.copy_({1})",
    "{0}[..., :1].zero_()",
    "{0}.relu_()",
    "{0}.logical_not_()",
)
_INSERTED = (
    *("{0}.clone()", "{0}.contiguous()", "{0}.detach()", "{0}[None][0]", "{0}[:len({0})]"),
    *("{0}.mT.contiguous().mT", "{0}.flatten().view_as({0})", "{0}.to(HALF).to({0}.dtype)"),
    *(
        "{0}.mT",
        "{0}.flip(-1)",
        "{0}.roll(1, 0)",
        "{0}[..., :1].expand_as({0})",
        "{0}.mT.reshape({0}.shape)",
    ),
    *("-{0}", "{0} * 0.5", "{0} + 0.25", "{0}.abs()", "{0}.nan_to_num()", "{0}.clamp(-1.0, 1.0)"),
)
_READS = (
    "{}",
    "{}",
    "{}.sin()",
    "{}.mean(-2)",
    "{}.sum()",
    "{}[0]",
    "{}.clone()",
    "{}.sum().softmax(-1)",
)
_LAYOUTS = (
    "({}).mT.contiguous().mT",
    "({}).transpose(0, -2).contiguous().transpose(0, -2)",
    "({}).transpose(1, 2).contiguous().transpose(1, 2)",
    "({}).repeat_interleave(2, -1)[..., ::2]",
    "F.pad({}, (8, 8))[..., 8:-8]",
    "torch.stack([{}] * 2)[1]",
)


def mutation(weight):
    def register(function):
        MUTATIONS[function] = weight
        return function

    return register


def _tensors(program, names=None):
    values = program.values().items()
    return {
        n: v for n, v in values if isinstance(v, torch.Tensor) and (names is None or n in names)
    }


def _known_at(program, line):
    return [*program.inputs, *filter(None, map(target, program.body[:line]))]


def _somewhere(program, random):
    """A place in the body, and a tensor that exists there: mostly one that is used close by."""
    line = random.randint(0, len(program.body))
    tensors = _tensors(program, _known_at(program, line))
    near = names_in(*program.body[max(line - 1, 0) : line + 1])
    name = random.choice([n for n in tensors if n in near or random.random() < 0.2])
    return line, name, tensors


def _alike(tensors, name, random):
    wanted = tensors[name].shape, tensors[name].dtype
    return random.choice(
        [n for n, t in tensors.items() if n != name and (t.shape, t.dtype) == wanted]
    )


def _occurrence(program, random, pattern):
    """A match in the body, and a function that replaces it."""
    found = [(i, m) for i, line in enumerate(program.body) for m in re.finditer(pattern, line)]
    line, match = random.choice(found)

    def replace(new):
        program.body[line] = match.string[: match.start()] + new + match.string[match.end() :]

    return line, match[0], replace


@mutation(4)
def repeat_an_operand(program, random):
    tensors = _tensors(program)
    line, name, replace = _occurrence(program, random, rf"\b({'|'.join(tensors)})\b(?! = |\.shape)")
    known = {n: tensors[n] for n in _known_at(program, line) if n in tensors}
    replace(_alike(known, name, random))


@mutation(1)
def swap_operands(program, random):
    _, pair, replace = _occurrence(program, random, r"\b[a-z]+\d+( [-+*/@] |, )[a-z]+\d+\b")
    replace("".join(reversed(re.split(r"( . |, )", pair))))


@mutation(1.5)
def alias_inputs(program, random):
    tensors = _tensors(program, program.inputs)
    name = random.choice(list(tensors))
    first, second = sorted([name, _alike(tensors, name, random)], key=list(tensors).index)
    program.inputs[second] = random.choice(["{}", "{}[:]", "{}.detach()"]).format(first)


@mutation(3)
def reuse_an_intermediate(program, random):
    line, name, _ = _somewhere(program, random)
    new = program.new_name("t")
    program.body.insert(line, f"{new} = {random.choice(_READS).format(name)}")
    program.outputs.append(new)


@mutation(3)
def insert_an_operation(program, random):
    line, name, _ = _somewhere(program, random)
    new = program.new_name("t")
    later = [re.sub(rf"\b{name}\b", new, text) for text in program.body[line:]]
    program.body[line:] = [f"{new} = {random.choice(_INSERTED).format(name)}", *later]
    program.outputs = [new if output == name else output for output in program.outputs]


@mutation(4)
def change_a_constant(program, random):
    _, old, replace = _occurrence(program, random, _NUMBER)
    is_integer = isinstance(ast.literal_eval(old), int)
    replace(
        str(random.choice([-2, -2, -1, 0, 1, 2, 3] if is_integer else [0.0, -0.5, 1.0, 2.0, 30.0]))
    )


@mutation(3)
def change_an_operator(program, random):
    known = [word for siblings in _SIBLINGS for word in siblings if word]
    _, old, replace = _occurrence(program, random, "|".join(map(re.escape, known)))
    replace(
        random.choice([new for group in _SIBLINGS if old in group for new in group if new != old])
    )


def _a_number(program, random):
    _, old, replace = _occurrence(
        program, random, _NUMBER if random.random() < 0.2 else r"(?<![\w.])(\d+\.\d+|1e-0\d)"
    )
    return ast.literal_eval(old), replace


@mutation(2)
def make_a_constant_a_tensor(program, random):
    value, replace = _a_number(program, random)
    if random.random() < 0.5:
        name = program.new_name("c")
        shape = random.choice([(), (1,)])
        program.inputs[name] = f"torch.full({shape}, {value}, dtype=DTYPE, device=DEVICE)"
        replace(name)
    else:
        other = f"torch.tensor({random.choice([0.0, 1.0, 2.0])})"
        replace(
            random.choice(["{0}", "({0} / {1})", "({0} * {1})", "({0} + {1}).sqrt()"]).format(
                f"torch.tensor({value})", other
            )
        )


@mutation(2.5)
def make_a_constant_a_setting(program, random):
    """Under `dynamic=True` it is an input, until a rule asks for its value. Some change later."""
    (value, replace), name = _a_number(program, random), f"settings.s{len(program.before)}"
    replace(name)
    program.before.append(f"{name} = {value} * (1 + call // 2)")
    program.options["dynamic"] = True
    program.calls = random.choice([program.calls, 4])


@mutation(2.5)
def make_a_constant_an_argument(program, random):
    """It mostly changes from call to call, and may stand for other constants too."""
    (value, replace), name = _a_number(program, random), program.new_name("s")
    replace(name)
    with contextlib.suppress(IndexError):
        if random.random() < 0.5:
            _a_number(program, random)[1](name)
    if random.random() < 0.3:
        program.defaults[name] = value
        program.options["dynamic"] = True
    else:
        program.inputs[name] = f"{value} * (1 + call)"
        program.calls = 4


@mutation(3)
def write_in_place(program, random):
    line, name, tensors = _somewhere(program, random)
    spelling = random.choice(_IN_PLACE)
    program.body.insert(
        line, spelling.format(name, "{1}" in spelling and _alike(tensors, name, random))
    )


@mutation(1)
def make_an_operation_in_place(program, random):
    _, old, replace = _occurrence(
        program, random, r"(?<== )\w+ [-+*/] \S+$|\.(masked_fill|relu|clamp|exp)\("
    )
    if old.startswith("."):
        replace(old.replace("(", "_("))
    else:
        left, sign, right = old.split()
        replace(f"{left}.{dict(zip('+-*/', ['add', 'sub', 'mul', 'div']))[sign]}_({right})")


@mutation(1.5)
def write_to_an_output(program, random):
    program.body.append(f"{random.choice(program.outputs)}.{random.choice(['add_(1)', 'mul_(2)'])}")


def write_before_the_backward(program, random):
    if random.random() < 0.5:
        program.after.append(f"outputs[{random.randrange(len(program.outputs))}].add_(1)")
    else:
        program.after.append(f"{random.choice(list(program.inputs))}.detach().fill_(1)")


@mutation(1)
def break_the_graph(program, random):
    program.body.insert(random.randrange(1, len(program.body)), "torch._dynamo.graph_break()")


@mutation(1)
def change_a_size(program, random):
    name = random.choice("BBSSTTE")
    first = int(program.sizes[name])
    later = random.sample([2, 4, 8, 16, 34] if name == "E" else [1, 2, 3, 8, 11], 2)
    program.sizes[name] = f"{(first, *later)}[call % 3]"
    program.calls = max(program.calls, 3)


@mutation(1.5)
def make_a_size_zero_or_one(program, random):
    program.sizes[random.choice("BSTHE")] = random.choice("011")


@mutation(1.5)
def drop_dimensions(program, random):
    name = random.choice(list(program.inputs))
    index = random.choice(["[0]", "[:1]", "[..., :1]", "[..., :1, :]", ".flatten()[0]", "[None]"])
    program.inputs[name] = f"({program.inputs[name]}){index}"


@mutation(0.7)
def make_all_sizes_dynamic(program, random):
    program.options["dynamic"] = True


@mutation(1)
def declare_a_range(program, random):
    tensors = _tensors(program, program.inputs)
    size = random.choice([size for tensor in tensors.values() for size in tensor.shape if size > 1])
    bounds = f"min={random.choice([2, size])}, max={random.choice([64, 512, 4096]) + size}"
    for name, tensor in tensors.items():
        for dim in (dim for dim in range(tensor.ndim) if tensor.shape[dim] == size):
            program.before.append(f"torch._dynamo.mark_dynamic({name}, {dim}, {bounds})")


@mutation(3)
def change_a_layout(program, random):
    name = random.choice(list(program.inputs))
    program.inputs[name] = random.choice(_LAYOUTS).format(program.inputs[name])


@mutation(1)
def change_a_dtype(program, random):
    name, tensor = random.choice(list(_tensors(program, program.inputs).items()))
    dtype = random.choice(["WIDE", "HALF"]) if tensor.is_floating_point() else "torch.int32"
    program.inputs[name] = f"({program.inputs[name]}).to({dtype})"


@mutation(3)
def plant_a_special_value(program, random):
    name, tensor = random.choice(list(_tensors(program, program.inputs).items()))
    view = name + random.choice(
        ["[..., -1, :]", "[..., -1, :]", "[..., -1]", "[..., 0, :]", "[..., 0, 0]"]
    )
    if tensor.is_floating_point() and random.random() < 0.85:
        program.before.append(
            f"poison({view}, {random.choice(['math.nan', 'math.inf', '-math.inf'])})"
        )
    else:
        program.before.append(f"{view}.fill_({random.choice([0, 0, -1])})")


@mutation(0.7)
def autocast(program, random):
    program.decorators = ["torch.autocast(DEVICE, torch.bfloat16)"]


def train(program, random):
    floats = [n for n, t in _tensors(program, program.inputs).items() if t.is_floating_point()]
    share = random.choice([0.3, 0.7, 1.0])
    program.trained = [n for n in floats if random.random() < share] or [random.choice(floats)]


def checkpoint(program, random):
    saved = random.choice([None, "attention", "mm"])
    program.checkpoint = (
        "use_reentrant=False" + f", context_fn=functools.partial(saving, {saved!r})" * bool(saved)
    )


def differentiate_inside(program, random):
    loss, new = f"{program.outputs[-1]}.square().sum()", program.new_name("t")
    leaf = random.choice(program.trained)
    program.body.append(f"{new} = torch.autograd.grad({loss}, {leaf}, create_graph=True)[0]")
    program.outputs[-1] = new


# These are drawn besides the others when the program has a backward.
TRAINING_MUTATIONS = {write_before_the_backward: 18, checkpoint: 6, differentiate_inside: 5}


def _mutated(program, random, weights):
    for _ in range(10):
        (change,) = random.choices(list(weights), list(weights.values()))
        changed = copy.deepcopy(program)
        with contextlib.suppress(Exception):
            change(changed, random)
            if changed != program and changed.runs_in_eager():
                if changed.after:  # In float64, a gradient may need what is overwritten.
                    Reference(changed)
                return changed
    return program


def generate(seed):
    """The program of a seed. Eager runs it."""
    random = Random(seed)
    program = fragments.write(random)
    if random.random() < (0.05 if program.sizes["S"] == "1" else 0.4):
        program = _mutated(program, random, {train: 1})
    weights = MUTATIONS | (TRAINING_MUTATIONS if program.trained else {})
    for _ in range(random.choice([0, 1, 1, 1, 2, 2, 2, 3, 4])):
        program = _mutated(program, random, weights)
    if torch.cuda.is_initialized():  # A mutation that eager refused may have ended the context.
        torch.cuda.synchronize()
    return program
