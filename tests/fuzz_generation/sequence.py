"""One sequence: a model, some changes to it, and requests to it between them."""

import contextlib
import copy
import functools
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import graph_store
import peft
import torch
import transformers

import ntcompile
from fuzz_generation import calls, models, oracle
from fuzz_generation.modes import MODES, engine_in


class Holder:
    """A change may wrap the model."""

    def __init__(self, model, is_ours):
        self.model, self.is_ours = model, is_ours

    @property
    def has_lora(self):
        is_adapted = isinstance(self.model, peft.PeftModel)
        return is_adapted and not self.model.active_peft_config.is_prompt_learning


@contextlib.contextmanager
def _hand_overs():
    reasons = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield reasons
    ours = [str(w.message) for w in caught if w.category.__module__ == "ntcompile.errors"]
    reasons += [message for message in ours if "leaves this request" in message]
    assert len(reasons) == len(ours), f"it warned: {ours}"


class Sequence:
    """`log` says what was done, and `counts` how many requests were served and handed over."""

    def __init__(self, seed):
        self.seed, self.draw = seed, random.Random(seed)
        self.log, self.counts = [], Counter()
        self.mode = self.draw.choices(list(MODES), MODES.values())[0]
        self.undo = []

    def start(self, name, attention):
        torch.manual_seed(self.seed)
        self.family = models.FAMILIES[name]
        model = self.family.build(attention)
        self.prefix = calls.random_tokens(self.draw, 34)
        drafts = self.family.is_served and self.mode != "fused" and self.draw.random() < 0.35
        self.drafter = calls.drafter_for(model, self.draw, self.family) if drafts else {}
        # Its unused cross-attention, or its images, would have named adapters handed over.
        self.takes_names = self.family.model_type not in ("bart", *models.VISION)
        if self.draw.random() < 0.25:
            model = models.with_adapters(model, self.draw)
            self.log.append("with adapters")
        self.ours, self.theirs = Holder(model, True), Holder(copy.deepcopy(model), False)
        kinds = {k: v if isinstance(v, int) else type(v).__name__ for k, v in self.drafter.items()}
        self.log.append(f"{name}, {attention}, {self.mode} {kinds}")

    def run(self):
        draw = self.draw
        name = draw.choice([*models.FAMILIES, "llama", "llama", "window", "two_kinds_of_layer"])
        self.start(name, draw.choice(models.FAMILIES[name].attentions))
        actions = [self.generate, self.chat, self.batch, self.threads, self.change, self.revert]
        with engine_in(self.mode, draw, self.counts):
            for action in draw.choices(actions, (6, 2, 2, 1, 3, 1), k=draw.randint(3, 6)):
                action()
                self.maybe_switch_adapters()
            if self.mode == "traced" and draw.random() < 0.5:
                self.log.append("restart")
                graph_store.restart()
            self.generate()

    @property
    def is_unusual(self):
        return not self.family.is_served or any(name in models.UNUSUAL for name, _ in self.undo)

    def change(self, name=None):
        names = [n for n in models.CHANGES if self.family.is_llama_like or "llama" not in n]
        name = name or self.draw.choice(names)
        if not self.is_unusual:  # One at a time, so that each can be undone.
            self.log.append(name)
            steps = []
            for holder in (self.ours, self.theirs):
                torch.manual_seed(self.seed)
                steps.append(models.CHANGES[name](holder))
            self.undo += [(name, steps)] if any(steps) else []

    def maybe_switch_adapters(self):
        if self.ours.has_lora and self.draw.random() < 0.5:
            self.log.append("adapter switched")
            for holder in (self.ours, self.theirs):
                models.adapter_switched(holder)

    def _names(self, count):
        """PEFT refuses names in training mode, and we hand them over if some layers are idle."""
        can = self.takes_names and self.ours.has_lora and not self.ours.model.training
        can &= all(name != "llama_fewer_layers" for name, _ in self.undo)
        if not can or self.draw.random() < 0.4:
            return {}
        names = self.draw.choices([*self.ours.model.peft_config, "__base__"], k=count)
        self.log.append(f"names {names}")
        return {"adapter_names": names}

    def _makers_of_names(self, count):
        return {key: lambda _, names=names: names for key, names in self._names(count).items()}

    def revert(self):
        if self.undo:
            name, steps = self.undo.pop()
            self.log.append(f"undo {name}")
            for step in filter(None, steps):
                step()

    def _call(self, names=None, among=calls.FEATURES):
        call = calls.plain_call(self.draw, self.prefix)
        if names is None:
            weights = [0.3 if name in calls.UNUSUAL else 1 for name in among]
            names = set(self.draw.choices(list(among), weights, k=self.draw.randint(0, 5)))
        for name in (name for name in calls.FEATURES if name in names):
            calls.FEATURES[name](call, self.draw, self.family)
            call.features.append(name)
            call.may_be_handed_over |= name in calls.UNUSUAL
        # transformers would refuse most of these calls with drafts.
        if not (self.is_unusual or call.may_be_handed_over) and self.draw.random() < 0.8:
            call.drafting = self.drafter
        rows = len(call.ids) * call.settings.get("num_return_sequences", 1)
        call.makers |= self._makers_of_names(rows)
        return call

    def _ours(self, call):
        args, kwargs = call.arguments(self.ours)
        model = self.ours.model
        if "generate" in vars(model):
            return model.generate(*args, **kwargs), kwargs
        return ntcompile.generate(model, *args, **kwargs), kwargs

    def _compare(self, call, ours, given, reasons):
        args, kwargs = call.arguments(self.theirs)
        generate = functools.partial(self.theirs.model.generate, *args, **kwargs)
        if reasons:
            assert self.is_unusual or call.may_be_handed_over, reasons
            torch.manual_seed(self.seed)
            theirs = generate()
        else:
            theirs = oracle.led_along(oracle.sequences_of(ours)[:, call.width :], generate)
            oracle.assert_same_output(ours, theirs, call.mask)
            oracle.assert_same_caches(ours, theirs, call.mask)
        oracle.assert_same_output(ours, theirs, call.mask)
        if "streamer" in kwargs:
            assert given["streamer"].seen == kwargs["streamer"].seen, "the streamers differ"
        self.counts["handed over" if reasons else "served"] += 1
        return theirs

    def generate(self, call=None):
        if call is None:
            call = self._call()
            if self.family.model_type in models.VISION:
                calls.add_images(call, self.draw, self.family)
        self.log.append(f"generate {list(call.ids.shape)} {call.features}")
        torch.manual_seed(self.seed)
        try:
            with _hand_overs() as reasons:
                ours, given = self._ours(call)
        except Exception as error:
            if not self._they_raise_it_too(call, error):
                raise
            self.counts["refused by both"] += 1
            # A callback may have changed one of them before the error, and not the other.
            self.theirs.model.load_state_dict(self.ours.model.state_dict())
            for module in (*self.ours.model.modules(), *self.theirs.model.modules()):
                if isinstance(module, peft.tuners.lora.LoraLayer):
                    module._forward_pre_hooks.clear()  # After an error, PEFT leaves them behind.
            return None
        theirs = self._compare(call, ours, given, reasons)
        states = (oracle.state_of(holder.model) for holder in (self.ours, self.theirs))
        assert next(states) == next(states), "the model was left in another state"
        return ours, theirs

    def _they_raise_it_too(self, call, error):
        args, kwargs = call.arguments(self.theirs)
        try:
            self.theirs.model.generate(*args, **kwargs)
        except Exception as theirs:
            return type(theirs) is type(error) and str(theirs) == str(error)
        return False

    def chat(self):
        """A turn, and then another that continues from each side's own cache."""
        usual = ("left_padding", "end_tokens", "own_criterion", "streamer", "penalty", "logits")
        first = self._call(among=usual)
        first.settings["return_dict_in_generate"] = True
        if self.is_unusual or not (outputs := self.generate(first)):
            return
        call, text = self._call(among=usual[1:]), outputs[0].sequences
        call.ids = torch.cat(
            [text, calls.random_tokens(self.draw, len(text), self.draw.randrange(9))], 1
        )
        call.mask = torch.nn.functional.pad(first.mask, (0, call.width - first.width), value=1)
        call.settings["return_dict_in_generate"] = True
        name = list(outputs[0].keys())[-1]
        call.makers[name] = lambda holder: oracle.cache_of(outputs[not holder.is_ours])
        call.makers.pop("adapter_names", None)
        call.makers |= self._makers_of_names(len(text))
        call.features.append("continued")
        self.generate(call)

    def threads(self):
        if self.is_unusual:
            return
        apart = {"model_changed_by_a_streamer", "model_changed_by_a_processor", "static_cache"}
        usual = [name for name in calls.FEATURES if name not in calls.UNUSUAL | apart]
        group = [self._call(among=usual) for _ in range(3)]
        self.log.append(f"threads {[(list(c.ids.shape), c.features) for c in group]}")
        with _hand_overs() as reasons, ThreadPoolExecutor(len(group)) as pool:
            results = list(pool.map(self._ours, group))
        assert not reasons, reasons
        for call, result in zip(group, results):
            self._compare(call, *result, reasons)

    def batch(self):
        if self.is_unusual:
            return
        usual = ("end_tokens", "minimum_length", "penalty", "sampling", "no_repeats")
        group = [self._call(among=usual) for _ in range(self.draw.randint(1, 7))]
        room = self.draw.choice((None, 64, 64, 100))
        self.log.append(f"batch in {room} {[(c.width, c.features) for c in group]}")
        configs = [transformers.GenerationConfig(**call.settings) for call in group]
        prompts = [call.ids[0].tolist() for call in group]
        named = self._names(len(group))
        settings = named | group[0].drafting
        with _hand_overs() as reasons:
            texts = ntcompile.generate_batch(
                self.ours.model, prompts, configs, max_cached_tokens=room, **settings
            )
        assert not reasons, reasons
        for index, (call, config, text) in enumerate(zip(group, configs, texts, strict=True)):
            ids, new = call.ids[:1], call.ids.new_tensor([text])
            given = {"attention_mask": call.mask[:1], "generation_config": config}
            given |= {key: names[index : index + 1] for key, names in named.items()}
            theirs = oracle.led_along(
                new, functools.partial(self.theirs.model.generate, ids, **given)
            )
            oracle.assert_same_output(torch.cat([ids, new], 1), theirs, call.mask)
            self.counts["served"] += 1
