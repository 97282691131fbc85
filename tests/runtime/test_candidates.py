import dataclasses

import pytest
import torch
from kernel_cases import CASES, attention, cross_entropy, matmul_nnz, skip_zeros
from numerics import DEVICE, assert_within_promise, in_float64, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton import OutOfResources

import ntcompile.lowerings  # noqa: F401
from ntcompile.errors import FallbackWarning
from ntcompile.lowerings import activation
from ntcompile.lowerings.attention.library import by_sdpa
from ntcompile.ops import Attention, GatedActivation, Sdpa
from ntcompile.runtime import (
    IMPLEMENTATIONS,
    LAST_RESORT,
    LOWERINGS,
    DeviceInfo,
    Kernel,
    Library,
    Plan,
    TorchCall,
    choose,
    library_reason,
)
from ntcompile.runtime.plan import placeholder

H100 = DeviceInfo("H100", arch=90, num_sms=132, shared_memory=232448)
BF16, FP32 = torch.bfloat16, torch.float32


def untranslatable(config, output, gate, up):
    output = gate if gate > 0 else up  # noqa: F841


BROKEN = Kernel(
    "broken",
    activation.arrangement,
    untranslatable,
    **dict.fromkeys(("output", "gate", "up"), "*rows width"),
)


@pytest.fixture
def broken_first(monkeypatch):
    """A call whose best candidate does not compile, with or without a working one after it."""

    def plant(then_working):
        def lower(gpu, call, outputs):
            (steps,) = activation.lower(gpu, call, outputs)
            yield [BROKEN(steps[0].config, **steps[0].operands)]
            yield from [steps] * then_working

        monkeypatch.setitem(LOWERINGS, GatedActivation, lower)
        monkeypatch.setattr(IMPLEMENTATIONS[GatedActivation], "plans", {})
        return CASES["gate-transposed"](FP32)

    return plant


@pytest.mark.parametrize(
    ("then_working", "options"), [(True, {"force": True}), (True, {"tune": 2}), (False, {})]
)
def test_a_kernel_that_does_not_compile_gives_way(broken_first, then_working, options):
    call = broken_first(then_working)
    with pytest.warns(FallbackWarning, match="gated_activation could not be built.*ntl.where"):
        (output,) = call.run(**options)
    torch.testing.assert_close(output, call.reference()[0])
    assert output.stride() == call.allocate()[0].stride()


def test_force_rules_out_pytorch(broken_first):
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match="rules out PyTorch"):
        broken_first(False).run(force=True)


def test_a_fallback_fails_these_tests(broken_first):
    with pytest.raises(FallbackWarning):
        broken_first(False).run()


def test_pytorch_runs_what_no_kernel_fits():
    def too_large(plan):
        raise OutOfResources(2, 1, "shared memory")

    with pytest.warns(FallbackWarning, match="no kernel of ntcompile::attention fits the H100"):
        assert choose(H100, CASES["attention-plain_130"](BF16), too_large).reason == LAST_RESORT


def run_by(library, call):
    tensors = []
    call.map(tensors.append)
    return library.load(call.map(placeholder))(tensors)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("attention-")])
def test_sdpa_computes_the_calls_that_it_accepts(case):
    call = CASES[case](FP32)
    library = by_sdpa(call, "")
    beyond_sdpa = ("fill", "replacing", "nan_rows", "softcap", "sinks", "statistics", "dropout")
    is_additive = call.mask is not None and call.mask.is_floating_point()
    assert (library.function is None) == (is_additive or any(word in case for word in beyond_sdpa))
    if library.function is not None:
        (output,) = run_by(library, call)
        assert output.stride() == call.allocate()[0].stride()
        exact = call.map(in_float64).reference()[0]
        torch.testing.assert_close(output, exact.float(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("case", ["rms_norm-heads", "block_mask-band", "cached_attention-normed"])
def test_the_reference_is_given_the_layout_of_the_op(case):
    call = CASES[case](BF16)
    with torch.autocast(DEVICE, torch.float16):
        (output,), (layout,) = run_by(Library(""), call), call.allocate()
    assert (output.dtype, output.stride()) == (layout.dtype, layout.stride())
    exact = call.map(in_float64).reference()[0]
    assert_within_promise(output, call.reference()[0].to(output.dtype), exact)


def test_a_result_in_the_layout_of_the_op_is_not_copied():
    call, result = CASES["gate-plain"](FP32), randn(3, 5, 700)
    assert run_by(Library("", lambda _: [result]), call)[0] is result


UNMASKED = {"from_unmasked_sdpa": True}


@pytest.mark.parametrize(
    ("dtype", "queries", "options", "reason"),
    [
        (BF16, 200, UNMASKED, "no mask"),
        (BF16, 200, {**UNMASKED, "upper": 0, "size": 128}, "no mask"),
        (BF16, 200, {**UNMASKED, "upper": 0, "size": 64}, None),
        (BF16, 200, {"upper": 0, "size": 128}, None),
        (BF16, 100, UNMASKED, None),
        (FP32, 200, {"mask": "bool"}, "full float32"),
    ],
)
def test_who_ranks_first_at_symbolic_sizes(dtype, queries, options, reason):
    call = attention(dtype, queries, **options)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fake = call.map(lambda tensor: mode.from_tensor(tensor, static_shapes=False))
        guards = list(mode.shape_env.guards)
        found = library_reason(fake, gpu=H100)
    assert isinstance(fake.query.shape[2], torch.SymInt) and mode.shape_env.guards == guards
    chosen = choose(H100, call, lambda plan: None)
    assert found == (chosen.reason if isinstance(chosen, Library) else None)
    assert found is None if reason is None else reason in found
    assert isinstance(choose(H100, call, lambda plan: None, force=True)[0], Plan)


def test_a_call_beyond_sdpa_that_is_an_op_runs_our_kernel():
    call = attention(BF16, 200, keep_statistics=True, **UNMASKED)
    assert "no mask" in library_reason(call, gpu=H100)
    assert library_reason(call, gpu=H100, inside_op=True) is None
    assert isinstance(choose(H100, call, lambda plan: None)[0], Plan)


def test_tf32_keeps_our_kernel_first():
    call = attention(FP32, 200)
    assert library_reason(call, gpu=H100) is not None
    assert library_reason(call, gpu=dataclasses.replace(H100, tf32=True)) is None


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ((2048, 2048, 2048), None),
        ((512, 512, 512), None),
        ((600, 3000, 5000), "long sum"),
        ((1000, 1000, 1000), "32 bytes"),
    ],
)
def test_cublas_ranks_first_where_our_product_with_counts_is_slower(sizes, reason):
    found = library_reason(matmul_nnz(BF16, sizes), gpu=H100)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(("batch", "is_left"), [(16, True), (32, False)])
def test_an_sdpa_with_dropout_is_left_until_it_pays_for_its_launches(batch, is_left):
    heads = torch.empty(batch, 12, 512, 64, dtype=BF16, device="meta")
    words = heads.new_empty(batch, 12, 512, dtype=torch.int32)
    noise = {"dropout": 0.1, "query_noise": words, "key_noise": words}
    mask = heads.new_empty(batch, 1, 512, 512, dtype=torch.bool)
    call = Sdpa(query=heads, key=heads, value=heads, mask=mask, **noise, order=[0, 1, 2, 3])
    assert ("cost the host" in (library_reason(call, gpu=H100) or "")) == is_left


def test_a_small_loss_and_a_small_sparse_product_are_left():
    assert "under 1 GiB" in library_reason(cross_entropy(BF16), gpu=H100)
    assert "read whole" in library_reason(skip_zeros(BF16, 1), gpu=H100)


def loss_matmuls(**options):
    """The tensors of each, its output first."""
    call = cross_entropy(BF16, wanted="x weight", **options)
    plan, _ = choose(H100, call, lambda plan: None, force=True)
    steps = (step for step in plan.steps if isinstance(step, TorchCall))
    return [step.tensors for step in steps if len(step.tensors) > 2]


def test_only_the_last_few_classes_of_a_loss_meet_an_unaligned_matmul():
    sizes = {size for call in loss_matmuls(bias=False) for tensor in call for size in tensor.shape}
    assert {256, 45} <= sizes and 301 not in sizes


@pytest.mark.parametrize("classes", [301, 320, 328])
def test_logits_with_a_bias_are_contiguous_so_that_they_are_rounded_once(classes):
    outputs = [call[0] for call in loss_matmuls(classes=classes) if call[-1].ndim == 1]
    assert outputs and all(output.is_contiguous() for output in outputs)


def test_sizes_that_depend_on_data_have_no_reason():
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        x = torch.empty(1, 2, mode.shape_env.create_unbacked_symint(), 64)
        call = Attention(query=x, key=x, value=x, order=[0, 1, 2, 3])
        assert library_reason(call, gpu=H100) is None
