"""Half a minute of the fuzzer. `python -m fuzz`, from the tests' folder, runs more."""

from collections import Counter

import pytest

from fuzz.compare import FAILED, excuses_too_many
from fuzz.seeds import Settings, check_seed

_SEEDS_IN_A_TEST = 15


@pytest.mark.parametrize("first", range(0, 2 * _SEEDS_IN_A_TEST, _SEEDS_IN_A_TEST))
def test_random_programs(first):
    made, statuses = Counter(), Counter()
    for seed in range(first, first + _SEEDS_IN_A_TEST):
        verdict = check_seed(seed, Settings(codegen_every=20))
        assert verdict.status != FAILED, f"seed {seed}: {verdict.kind}: {verdict.detail}"
        made += verdict.made
        statuses[verdict.status] += 1
    assert len(made) >= 4
    assert not excuses_too_many(statuses)
