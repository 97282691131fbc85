import pytest
import torch
from kernel_cases import CASES

import ntcompile.lowerings  # noqa: F401
from ntcompile.runtime import DeviceInfo, plans
from ntcompile.runtime.autotune import tuned

H100 = DeviceInfo("H100", arch=90, num_sms=132, shared_memory=232448)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


class Stopwatch:
    """Stands in for a GPU on which more warps are faster, by `gain` for each doubling."""

    def __init__(self, gain=0.2):
        self.gain, self.configs = gain, set()

    def __call__(self, runs):
        configs = [plan.launches[0].config for plan in runs]
        self.configs.update(configs)
        return [(1 - self.gain) ** config.num_warps.bit_length() for config in configs]


def tuned_warps(timer, gpu=H100, cap=50, load=lambda plan: plan):
    call = CASES["rms_norm-plain"](torch.bfloat16)
    return tuned(next(plans(gpu, call)), call, cap, load, timer).launches[0].config.num_warps


def up_to_eight_warps(plan):
    if plan.launches[0].config.num_warps > 8:
        raise RuntimeError("PassManager::run failed")
    return plan


def test_a_config_that_fails_gives_way():
    assert tuned_warps(Stopwatch(), load=up_to_eight_warps) == 8


def test_a_stored_config_that_fails_gives_way_to_the_default():
    assert tuned_warps(Stopwatch()) == 16
    assert tuned_warps(Stopwatch(), load=up_to_eight_warps) == tuned_warps(Stopwatch(), cap=1)


def test_the_winner_is_kept_for_its_gpu():
    assert tuned_warps(Stopwatch()) == 16
    again, elsewhere = Stopwatch(), Stopwatch()
    assert tuned_warps(again) == 16 and not again.configs
    tuned_warps(elsewhere, DeviceInfo("A100", 80, 108, 166912))
    assert elsewhere.configs


def test_a_gain_within_the_noise_keeps_the_default():
    assert tuned_warps(Stopwatch(gain=0.002)) == tuned_warps(Stopwatch(), cap=1)


def test_a_win_that_does_not_repeat_keeps_the_default():
    lucky = [Stopwatch()]

    def lucky_once(runs):
        return (lucky.pop() if lucky else Stopwatch(gain=0))(runs)

    assert tuned_warps(lucky_once) == tuned_warps(Stopwatch(), cap=1)


def test_the_cap_is_kept():
    tuned_warps(timer := Stopwatch(), cap=3)
    assert len(timer.configs) == 3


@pytest.mark.parametrize("damage", ['{"nor', "[]", '{"norm": {"num_warps": 3}}', "\0"])
def test_an_unreadable_entry_is_measured_again(damage, tmp_path):
    tuned_warps(Stopwatch())
    (entry,) = tmp_path.rglob("tuning/*")
    entry.write_text(damage)
    assert tuned_warps(timer := Stopwatch()) == 16 and timer.configs


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["matmul_nnz-relu", "cached_attention-normed"])
def test_measuring_leaves_no_trace_in_the_results(case, tmp_path):
    def results(**options):
        torch.manual_seed(0)
        call = CASES[case](torch.bfloat16)
        return call.run(**options) + [getattr(call, name) for name in call.mutates]

    torch.testing.assert_close(results(tune=3), results())
    assert list(tmp_path.rglob("tuning/*"))


@pytest.mark.gpu
def test_nothing_is_measured_during_capture(tmp_path):
    call = CASES["gate-plain"](torch.bfloat16)
    expected = call.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = call.run(tune=4)
    graph.replay()
    assert torch.equal(*actual, *expected) and not list(tmp_path.rglob("tuning/*"))
