"""A specialised application means what the Python meant, or it is refused."""

import inspect

import pytest

from ntcompile.runtime import Config
from ntcompile.runtime.specialise import specialise

NEGATIVE = -2
SIZES = (1, 2)


def doubled(x, times=2):
    twice = x * times
    return twice


def with_none(x):
    return x + 1, None


def overwrite(out):
    out[0] = 7
    return 1


def helper_in_a_while(config, out, x):
    value = x + 1
    while value < 20:
        value = doubled(value)
    out[0] = value


def flag_set_twice(config, out, x):
    flag = False
    flag = True
    out[0] = x if flag else -1


def flag_within_one_block(config, out, x):
    if x > 1:
        flag = True
        out[0] = 5 if flag else 6


def none_then_a_value(config, out, x):
    best = None
    best = x + 1
    out[0] = 0 if best is None else best


def none_in_a_tuple(config, out, x):
    value, extra = with_none(x)
    out[0] = value if extra is None else -1


def keywords(config, out, x):
    out[0] = doubled(x, times=3) + doubled(x)


def negative_constant(config, out, x):
    out[0] = x + NEGATIVE**2


def steps(count, size):
    for last in (False, True):
        for index in range(count):
            yield index * size, last


def over_a_generator(config, out, x):
    size = x + 1
    for step, last in steps(x, size):
        size += 2 * step + 1 if last else step
    out[0] = size


def empty_block(config, out, x):
    if x > 1:  # noqa: SIM102
        if config.pdl:
            out[0] = 1


@pytest.mark.parametrize(
    "application",
    [
        helper_in_a_while,
        flag_set_twice,
        flag_within_one_block,
        none_then_a_value,
        none_in_a_tuple,
        keywords,
        negative_constant,
        over_a_generator,
        empty_block,
    ],
)
def test_the_meaning_is_kept(application):
    specialised = specialise(application, "specialised", Config(), ["out", "x"])
    assert "config" not in inspect.getsource(specialised)
    for x in range(4):
        actual, expected = [0], [0]
        specialised(actual, x)
        application(Config(), expected, x)
        assert actual == expected


def flag_under_an_if(config, out, x):
    flag = False
    if x > 1:
        flag = True
    out[0] = 1 if flag else 0


def flag_in_both_branches(config, out, x):
    if x > 1:  # noqa: SIM108
        flag = True
    else:
        flag = False
    out[0] = flag


def flag_in_a_loop(config, out, x):
    first = True
    for index in range(x):
        if first:
            out[0] = index
        first = False


def variable_becomes_a_flag(config, out, x):
    flag = x > 2
    if x == 0:
        flag = True
    out[0] = flag


def none_becomes_a_variable(config, out, x):
    best = None
    for index in range(x):
        best = index if best is None else best + index


def helper_in_a_condition(config, out, x):
    value = x + 1
    while doubled(value) < 20:
        value += 1


def store_within_an_expression(config, out, x):
    out[1] = out[0] + overwrite(out)


def early_return(config, out, x):
    if x > 1:
        return


def leaves_a_loop(config, out, x):
    for _ in (1, 2):
        break


def loop_with_else(config, out, x):
    for index in range(x):
        out[0] = index
    else:
        out[0] = 1


def unrolls_variables(config, out, x):
    value = x + 1
    for step in (value, value):
        value += step


def updates_an_operand(config, out, x):
    out[0] += x


def identity_of_values(config, out, x):
    out[0] = x is out


def reads_an_object(config, out, x):
    out[0] = SIZES[0]


def comprehension(config, out, x):
    out[0] = [doubled(index) for index in range(x)]


def generator_as_a_value(config, out, x):
    out[0] = steps(x, 1)


def wrong_arguments(config, out, x):
    out[0] = doubled(x, by=3)


@pytest.mark.parametrize(
    ("application", "problem"),
    [
        (flag_under_an_if, "changes `flag`"),
        (flag_in_both_branches, "reads `flag`"),
        (flag_in_a_loop, "changes `first`"),
        (variable_becomes_a_flag, "changes `flag`"),
        (none_becomes_a_variable, "changes `best`"),
        (helper_in_a_condition, "condition of a `while`"),
        (store_within_an_expression, "overwrite, which stores"),
        (early_return, "returns under"),
        (leaves_a_loop, "Break"),
        (loop_with_else, "`else`"),
        (unrolls_variables, "unrolls"),
        (updates_an_operand, "no variable"),
        (identity_of_values, "other than None"),
        (reads_an_object, "reads `SIZES`"),
        (comprehension, "ListComp"),
        (generator_as_a_value, "yields"),
        (wrong_arguments, "wrong arguments"),
    ],
)
def test_the_rest_is_refused(application, problem):
    with pytest.raises(SyntaxError, match=problem) as refusal:
        specialise(application, "specialised", Config(), ["out", "x"])
    assert refusal.value.filename == __file__
