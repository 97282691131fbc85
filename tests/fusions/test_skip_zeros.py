import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check
from numerics import randn

NAME = "linear_skip_zeros"
SPARSE = {
    "relu": lambda x, e: F.linear(x, e).relu(),
    "squared": lambda x, e: F.linear(x, e).relu().square(),
    "gated": lambda x, e: F.linear(x, e).relu() * F.linear(x.flip(-1), e),
    "of_an_input": lambda x, e: (x.repeat(1, 25) - 1).clamp(min=0),
}


def operands(rows=1, dtype=torch.float32):
    return [randn(*shape, dtype=dtype, scale=0.3) for shape in ((rows, 24), (600, 24), (600, 24))]


@pytest.mark.parametrize(("name", "rows"), list(zip(SPARSE, (1, 3, 8, 1))))
def test_a_decoder_with_a_residual(name, rows):
    backend = check(lambda x, e, d: SPARSE[name](x * 4, e) @ d + x, *operands(rows, torch.bfloat16))
    assert backend.report.fusions[NAME] == backend.report.fusions["linear_residual"] == 1


def test_a_symbolic_batch_runs_with_many_rows_too():
    backend, decode = Compiled(), lambda x, e, d: F.linear(x, e).relu() @ d
    compiled = torch.compile(decode, backend=backend)
    for rows in (2, 20, 40):
        x, *weights = operands(rows)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x, *weights), decode(x, *weights))
    assert backend.compiles == backend.report.fusions[NAME] == 1


def test_a_skipped_row_is_not_read_and_a_nan_input_is_not_skipped():
    compiled = torch.compile(lambda h, d: h.relu() @ d, backend=Compiled())
    hidden, decoder = randn(1, 600), randn(600, 24)
    expected = hidden.relu() @ decoder
    decoder[hidden[0] <= 0] = math.nan
    torch.testing.assert_close(compiled(hidden, decoder), expected)
    hidden[0, hidden.argmax()] = math.nan
    assert compiled(hidden, decoder).isnan().all()


def test_the_advice_for_a_linear_layer_works():
    layer, hidden = torch.nn.Linear(600, 24).to(randn(1).device), randn(1, 600)

    def decode(hidden, weight):
        return F.linear(hidden.relu(), weight)

    backend = check(decode, hidden, layer.weight.data, declined="weight.data.T.contiguous().T")
    assert not backend.report.fusions[NAME]
    assert check(decode, hidden, layer.weight.data.T.contiguous().T).report.fusions[NAME] == 1


@pytest.mark.parametrize(
    ("rows", "function"), [(1, lambda h: h.relu() + 1), (1, F.gelu), (9, torch.relu)]
)
def test_inputs_with_few_shared_zeros_read_the_whole_weight(rows, function):
    backend = check(lambda h, d: function(h) @ d, randn(rows, 600), randn(600, 24))
    assert backend.report.fusions == {"linear": 1}
