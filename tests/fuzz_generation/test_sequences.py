import graph_store
import pytest

from fuzz_generation.sequence import Sequence


@pytest.fixture(scope="module", autouse=True)
def nothing_stays_loaded():
    yield
    graph_store.restart()


@pytest.mark.keeps_graphs
@pytest.mark.parametrize("seed", range(16))
def test_a_sample_of_sequences(seed):
    sequence = Sequence(seed)
    try:
        sequence.run()
    finally:
        print(*sequence.log, sep="\n")
    assert sequence.counts["served"] + sequence.counts["handed over"] > 0
