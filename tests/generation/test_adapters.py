"""LoRA adapters: switching among them, and batches that mix them."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from generating import GREEDY, LOGITS, agree, alone, engine_of, padded
from makers import MAKERS, by_bitsandbytes, write
from numerics import DEVICE
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile.errors import FallbackWarning
from ntcompile.generation.adapters import models, peft_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
BASE = "__base__"
UNALIKE = {
    "a": {"r": 4},
    "b": {"r": 8, "lora_alpha": 30, "target_modules": ["v_proj", "o_proj", "lm_head"]},
    "c": {"r": 2, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {"up_proj": 30}},
}


def add(model, name, **settings):
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    if not isinstance(model, peft.PeftModel):
        return peft.get_peft_model(model, config, name).eval()
    model.add_adapter(name, config)
    return model.eval()


def adapted(family="llama", adapters=UNALIKE, **sizes):
    model = tiny_model(family, **{"num_hidden_layers": 1, "tie_word_embeddings": False} | sizes)
    for name, settings in adapters.items():
        model = add(model, name, **settings)
    return model


def weight_of(model, name):
    return model.get_base_model().model.layers[0].self_attn.v_proj.lora_B[name].weight


def test_a_switch_compiles_probes_and_records_nothing(traced, monkeypatch):
    model, ids = adapted(adapters={"0": {}}), tokens(1, 9)
    texts = {tuple(agree(model, ids)[0].tolist()) for _ in range(2)}
    engine, graphs = engine_of(model.get_base_model()), len(traced)
    pool, recorded = engine.runner.pools.layers[0][0], set(engine.runner.graphs._entries)
    monkeypatch.setattr(models.Served, "_probed", None)
    for index in range(1, 12):
        add(model, str(index), lora_alpha=3 * index, use_rslora=index % 2).set_adapter(str(index))
        texts.add(tuple(agree(model, ids)[0].tolist()))
    assert len(texts) > 6 and len(traced) == graphs
    assert engine_of(model.get_base_model()) is engine and engine.runner.pools.layers[0][0] is pool
    assert set(engine.runner.graphs._entries) == recorded


def test_idle_adapters_are_not_visited(in_eager, monkeypatch):
    model, ids = adapted(), tokens(2, 5)
    calls = [{}, {"adapter_names": ["a", "b"]}, {"stopping_criteria": [lambda i, _: i[:, 0] < 0]}]
    for settings in calls:
        agree(model, ids, **settings)
    idle = model.get_base_model().model.layers[0].mlp.up_proj.lora_A["c"]
    del vars(idle)["_modules"]  # Any walk over it now raises.
    for settings in calls:
        ntcompile.generate(model, ids, **GREEDY | settings)


def test_a_mixed_batch_is_fused(reports):
    model = adapted(adapters={"a": {}, "b": {"lora_alpha": 3}})
    settings = LOGITS | {"max_new_tokens": 2}
    agree(model, **padded(), adapter_names=["a", BASE, "b"], **settings)
    agree(model, **padded(), adapter_names=["b", "b", "b"], **settings)
    assert len(reports) == 2
    for graph in reports:
        assert (graph.calls["ntcompile.gathered_gemm"], graph.calls["ntcompile.gemm"]) == (4, 5)
    # Two of those take the place of a norm.
    assert reports[1].report.fusions["linear_lora"] == 7 and not reports[1].calls["ntcompile.norm"]


def test_unalike_adapters_in_every_kind_of_call(traced):
    model, names = adapted(), ["c", BASE, "b"]
    first = agree(model, **padded(), adapter_names=names, **LOGITS)
    assert not torch.equal(first, agree(model, **padded()))
    graphs = len(traced)
    samples = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    agree(model, tokens(2, 40), adapter_names=["a", "b", "c", "a"], **samples)

    settings = GREEDY | {"adapter_names": names, "return_dict_in_generate": True}
    turn = ntcompile.generate(model, tokens(3, 7), **settings)
    ids = torch.cat([turn.sequences, tokens(3, 4)], 1)
    turn = ntcompile.generate(model, ids, **settings, **dict([list(turn.items())[-1]]))
    assert torch.equal(turn.sequences, model.generate(ids, **settings).sequences)
    assert len(traced) == graphs


def test_rows_of_padded_prompts_keep_their_adapters(in_eager, steps):
    model = adapted("lfm2", {"a": {}, "b": {"r": 2}}, num_hidden_layers=2)
    agree(model, **padded(16, 35), adapter_names=["a", BASE, "b", "b"] * 4, **LOGITS)
    assert steps[0][1] == 16


@pytest.mark.parametrize("family", ["lfm2", "gpt2", "qwen2_moe"])
def test_other_families(family, in_eager):
    layers = {"lfm2": 2}.get(family, 1)
    targets = {"target_modules": ["shared_expert_gate", "v_proj"]} if "moe" in family else {}
    model = adapted(family, {"a": targets, "b": {"r": 2} | targets}, num_hidden_layers=layers)
    prompts, names = [[5, 6, 7, 8], [9, 10, 11], [5, 6, 7, 8]], ["a", "b", BASE]
    texts = ntcompile.generate_batch(model, prompts, adapter_names=names, **GREEDY)
    # PEFT cannot mix adapters on a layer whose input is flattened.
    for prompt, name, text in zip(prompts[:2], names, texts):
        model.set_adapter(name)
        assert text == alone(model, prompt, **GREEDY)
    with model.disable_adapter():
        assert texts[2] == alone(model, prompts[2], **GREEDY)
    (layout,) = engine_of(model.get_base_model()).runner._banks
    assert (layout.slots == 1) == ("moe" in family)


@pytest.mark.parametrize("loader", ["ntcompile", "transformers"])
def test_quantised_base_layers(loader, in_eager, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    if loader == "transformers":
        model = by_bitsandbytes(model, tmp_path, torch.float32)
    else:
        write(model, MAKERS["gptq_ordered"](), tmp_path / "model")
        model = ntcompile.from_pretrained(tmp_path / "model", device_map=DEVICE)
    model = add(add(model, "a"), "b", r=2)
    agree(model, **padded(), adapter_names=["b", BASE, "a"], **LOGITS | {"max_new_tokens": 2})


def test_drafts(in_eager):
    model, ids = adapted(), tokens(1, 4).repeat(3, 3)
    settings = GREEDY | {"adapter_names": ["b", "a", "c"], "max_new_tokens": 12}
    ours = ntcompile.generate(model, ids, prompt_lookup_num_tokens=3, **settings)
    assert torch.equal(ours, model.generate(ids, **settings))
    assert models.count_rounds(model.get_base_model())[0]


def test_more_adapters_than_slots_from_several_threads(in_eager, monkeypatch, steps):
    monkeypatch.setattr(peft_lora, "_USUAL_SLOTS", (2, 2))
    model, names = adapted(), ["a", "b", "c", BASE, "b", "a", "c"]
    prompts = [tokens(1, 20)[0].tolist()] * len(names)
    expected = {name: alone(model, prompts[0], adapter_names=[name], **GREEDY) for name in names}
    assert len(set(map(tuple, expected.values()))) == 4
    texts = ntcompile.generate_batch(model, prompts, adapter_names=names, **GREEDY)
    assert texts == [expected[name] for name in names]
    assert max(rows for _, rows in steps) == 4

    def one(name):
        ids = torch.tensor(prompts[:1], device=model.device)
        text = ntcompile.generate(model, ids, adapter_names=name and [name], **GREEDY)
        return text[0, 20:].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(one, [None, *names])) == [expected[name] for name in ("a", *names)]


def test_a_prefix_is_kept_only_for_the_same_weights(traced, steps, monkeypatch):
    monkeypatch.setattr("ntcompile.generation.engine._LONG_PROMPT", 32)
    model, ids = adapted(adapters={"a": {}, "b": {}}), tokens(1, 40)

    def tokens_read():
        steps.clear()
        agree(model, ids, **LOGITS)
        return sum(count for count, _ in steps)

    assert [tokens_read(), tokens_read()] == [40, 8]
    model.set_adapter("b")
    assert tokens_read() == 40
    model.set_adapter("a")
    assert tokens_read() == 8
    weight_of(model, "a").data.neg_()
    assert tokens_read() == 40
    model.get_base_model().model.layers[0].self_attn.v_proj.scale_layer(3)
    assert tokens_read() == 40


def test_changes_between_calls_and_within_one(in_eager):
    model, names = adapted(), {"adapter_names": ["a", "b", "c"]}
    before = agree(model, **padded(), **names)
    weight_of(model, "b").data.mul_(-4)
    assert not torch.equal(before, agree(model, **padded(), **names))

    def twice(change, **settings):
        def process(ids, scores):
            if ids.shape[1] == 11:
                change()
            return scores

        settings |= GREEDY | LOGITS | padded() | {"logits_processor": [process]}
        ours = ntcompile.generate(model, **settings)
        change()
        torch.testing.assert_close(ours.logits, model.generate(**settings).logits)

    twice(weight_of(model, "b").data.neg_, **names)
    with pytest.warns(FallbackWarning, match="in the middle of a text"):
        twice(lambda: model.set_adapter("a" if model.active_adapter == "c" else "c"))


def test_a_broken_adapter_harms_no_other(in_eager):
    model = adapted()
    weight_of(model, "a").data.fill_(torch.nan)
    settings = GREEDY | padded() | {"adapter_names": ["b", "a", BASE]}
    assert torch.equal(ntcompile.generate(model, **settings)[::2], model.generate(**settings)[::2])


def test_errors_are_those_of_peft(in_eager):
    model, ids = add(adapted(), "dora", use_dora=True), tokens(2, 5)

    def raises(message, names, generate=ntcompile.generate):
        with pytest.raises(ValueError, match=message):
            generate(model, ids, adapter_names=names, **GREEDY)
        assert not any(module._forward_pre_hooks for module in model.modules())

    raises("non-existing adapter.*: typo", ["a", "typo"])
    raises("non-existing adapter.*: typo", ["a", "typo"], ntcompile.generate_batch)
    raises("but got 1 and 2", ["a"])
    raises("a name for each of the 2 prompts", ["a"], ntcompile.generate_batch)
    raises("DoRA", ["a", "dora"])
    agree(model, ids, adapter_names=["a", "b"])
    with model.disable_adapter():
        agree(model, ids, adapter_names=["a", "b"], **LOGITS)
    model.merge_adapter()
    raises("merged adapters", ["a", "b"])
    agree(model, ids, **LOGITS)
    model.unmerge_adapter()
    model.train()
    raises("training mode", ["a", "b"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, None),
        ({"lora_bias": True}, "has a bias"),
        ({"modules_to_save": ["lm_head"]}, "ModulesToSaveWrapper"),
        ({"target_modules": ["embed_tokens", "v_proj"]}, "Embedding"),
    ],
)
def test_other_adapters_run_in_their_own_layers(settings, reason, in_eager):
    model, ids = (
        adapted(adapters={"a": settings, "b": {"target_modules": ["q_proj"]}}),
        tokens(2, 5),
    )
    for name in "aba":
        model.set_adapter(name)
        agree(model, ids, **LOGITS)
    if reason is not None:
        with pytest.warns(FallbackWarning, match=reason):
            agree(model, ids, adapter_names=["a", BASE])


def test_a_deleted_adapter_and_the_model_are_freed(in_eager):
    model = adapted()
    agree(model, **padded(), adapter_names=["a", "b", "c"])
    weight, base = weakref.ref(weight_of(model, "b")), weakref.ref(model.get_base_model())
    model.delete_adapter("b")
    gc.collect()
    assert weight() is None
    del model
    gc.collect()
    assert base() is None
