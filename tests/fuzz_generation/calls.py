"""The calls of `generate` that a sequence makes. Each feature adds to a plain one."""

import dataclasses

import numpy as np
import torch
import transformers
from numerics import DEVICE
from tiny_heads import tiny_eagle3
from tiny_models import IMAGE, as_processed, tiny_model

from fuzz_generation.models import POSITIONS, VOCABULARY, weight_moved, weight_updated

FEATURES = {}
# With these, a call may be handed over.
UNUSUAL = set()


class Recorder:
    """A streamer."""

    def __init__(self, on_token=None):
        self.seen, self.on_token = [], on_token

    def put(self, value):
        self.seen.append(value.tolist())
        if self.on_token is not None:
            self.on_token(len(self.seen) - 1)

    def end(self):
        self.seen.append("end")


@dataclasses.dataclass
class Call:
    ids: torch.Tensor
    mask: torch.Tensor
    settings: dict
    features: list = dataclasses.field(default_factory=list)
    # For arguments that have a state, or belong to one of the two models: a function of its holder.
    makers: dict = dataclasses.field(default_factory=dict)
    # Only our side gets these.
    drafting: dict = dataclasses.field(default_factory=dict)
    is_positional: bool = False
    may_be_handed_over: bool = False

    @property
    def width(self):
        return self.ids.shape[1]

    def arguments(self, holder):
        given = {"attention_mask": self.mask, **self.settings}
        given |= {name: make(holder) for name, make in self.makers.items()}
        given |= self.drafting if holder.is_ours else {}
        if not self.is_positional:
            return (), {"input_ids": self.ids, **given}
        config = transformers.GenerationConfig(max_new_tokens=given.pop("max_new_tokens"))
        return (self.ids, config), given


def random_tokens(draw, *shape):
    flat = [draw.randrange(3, VOCABULARY) for _ in range(int(np.prod(shape)))]
    return torch.tensor(flat, dtype=torch.int64, device=DEVICE).view(shape)


def plain_call(draw, prefix):
    """Half of the prompts begin with `prefix`."""
    ids = random_tokens(
        draw, draw.choice((1, 1, 2, 3, 5)), draw.choice((1, 2, 5, 9, 16, 17, 33, 40))
    )
    if draw.random() < 0.5:
        ids[:, : len(prefix)] = prefix[: ids.shape[1]]
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    settings["max_new_tokens"] = draw.choice((1, 2, 4, 6, 6, 9, 20))
    return Call(ids, torch.ones_like(ids), settings)


def feature(function):
    FEATURES[function.__name__] = function
    return function


def unusual(function):
    UNUSUAL.add(function.__name__)
    return feature(function)


def _often_drawn(draw):
    """So many end tokens that rows end at different times."""
    return draw.sample(range(3, VOCABULARY), draw.choice((8, 30)))


@feature
def left_padding(call, draw, family):
    for row in range(len(call.ids)):
        count = draw.randrange(call.width)
        call.ids[row, :count] = call.mask[row, :count] = 0


@feature
def holes(call, draw, family):
    for row in range(len(call.ids)):
        for _ in range(3 * (call.width > 2)):
            call.mask[row, draw.randrange(1, call.width - 1)] = 0


@unusual
def right_padding(call, draw, family):
    call.mask[-1, draw.randrange(1, call.width + 1) :] = 0


@unusual
def empty_row(call, draw, family):
    call.mask[-1] = 0


@feature
def end_tokens(call, draw, family):
    call.settings["eos_token_id"] = _often_drawn(draw)


@feature
def end_tokens_in_a_matrix(call, draw, family):
    call.settings["eos_token_id"] = [[token] for token in _often_drawn(draw)]


@feature
def minimum_length(call, draw, family):
    call.settings |= {"eos_token_id": _often_drawn(draw), "min_new_tokens": 1}
    call.settings["min_new_tokens"] += draw.randrange(call.settings["max_new_tokens"])


@feature
def own_minimum_length(call, draw, family):
    ends, least = _often_drawn(draw), draw.choice((0, call.width + 2))
    call.settings["eos_token_id"] = ends
    processor = transformers.MinLengthLogitsProcessor(least, ends, DEVICE)
    call.makers["logits_processor"] = lambda _: [processor]


@feature
def penalty(call, draw, family):
    call.settings["repetition_penalty"] = draw.choice((0.4, 1.5, 4.0))


@feature
def sampling(call, draw, family):
    call.settings |= {"do_sample": True, "top_k": draw.choice((0, 1, 3, 50))}
    call.settings |= {"top_p": draw.choice((1.0, 0.3)), "min_p": draw.choice((None, 0.5))}
    call.settings["temperature"] = draw.choice((0.3, 1.0, 2.0))


@feature
def several_samples(call, draw, family):
    call.settings |= {"do_sample": True, "top_k": 4, "num_return_sequences": 3}


@feature
def numpy_length(call, draw, family):
    call.settings["max_new_tokens"] = np.int64(call.settings["max_new_tokens"])


@feature
def positional(call, draw, family):
    call.is_positional = True


@feature
def two_length_criteria(call, draw, family):
    lengths = call.width + 7, call.width + 2
    call.makers["stopping_criteria"] = lambda _: list(map(transformers.MaxLengthCriteria, lengths))


@feature
def own_criterion(call, draw, family):
    step = draw.choice((2, 3, 7))
    call.makers["stopping_criteria"] = lambda _: [lambda ids, scores: ids[:, -1] % step == 0]


@feature
def own_processor(call, draw, family):
    def favour_neighbours(ids, scores):
        return scores.scatter_add(1, (ids[:, -1:] + 1) % VOCABULARY, torch.ones_like(scores))

    call.makers["logits_processor"] = lambda _: [favour_neighbours]


@feature
def no_repeats(call, draw, family):
    call.settings["no_repeat_ngram_size"] = 1


@feature
def streamer(call, draw, family):
    call.makers["streamer"] = lambda _: Recorder()


@feature
def model_changed_by_a_streamer(call, draw, family):
    at, change = draw.randrange(4), draw.choice((weight_moved, weight_updated))
    call.makers["streamer"] = lambda holder: Recorder(lambda count: count == at and change(holder))


@feature
def model_changed_by_a_processor(call, draw, family):
    def make(holder):
        def process(ids, scores):
            if ids.shape[1] == call.width + 3:
                weight_moved(holder)
            return scores

        return [process]

    call.makers["logits_processor"] = make


@feature
def logits(call, draw, family):
    call.settings |= {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@feature
def returned_cache(call, draw, family):
    call.settings["return_dict_in_generate"] = True


@feature
def static_cache(call, draw, family):
    # transformers' own loop would compile on a GPU, and builds ALiBi for the wrong length.
    if DEVICE == "cpu" and family.takes_positions and family.is_served:
        call.settings |= {"return_dict_in_generate": True, "cache_implementation": "static"}


@feature
def chunked(call, draw, family):
    # transformers chunks as it reads the whole only if the mask applies the window.
    is_plain = "position_ids" not in call.settings and (call.mask.all() or not family.has_states)
    # And transformers 5.17 cuts positions that have several axes along the wrong one.
    if family.is_served and is_plain and family.model_type != "qwen3_5":
        call.settings["prefill_chunk_size"] = draw.choice((1, 4, 7))


@feature
def shifted_positions(call, draw, family):
    if family.takes_positions:
        last = POSITIONS - call.width - call.settings["max_new_tokens"]
        start = draw.choice((3, last)) if last > 3 else 0
        call.settings["position_ids"] = torch.arange(call.width, device=DEVICE)[None] + start
        call.settings["position_ids"] = call.settings["position_ids"].expand_as(call.ids)


@unusual
def fractional_positions(call, draw, family):
    if not family.has_learned_positions:
        halves = torch.arange(call.width, device=DEVICE) / 2
        call.settings["position_ids"] = halves.expand_as(call.ids)


@unusual
def model_argument(call, draw, family):
    call.settings["is_causal"] = False


@unusual
def beams(call, draw, family):
    call.settings["num_beams"] = 2


def add_images(call, draw, family):
    """After the features, since an image's tokens must be visible. Some rows get none."""
    refused = {"prefill_chunk_size", "position_ids", "is_causal"} & call.settings.keys()
    if call.width >= 9 and not refused:
        rows = draw.randint(0, len(call.ids))
        call.ids.clamp_(max=120)[:rows, -6:-2], call.mask[:rows, -6:-2] = IMAGE, 1
        call.settings |= as_processed(family.model_type, call.ids)
        call.features.append(f"{rows} images")


def drafter_for(model, draw, family):
    """Arguments for speculative decoding. A twin of the model has most of its drafts accepted."""
    kinds = ["lookup", "stranger"] + ["twin", "twin"] * family.takes_positions
    kind = draw.choice(kinds + ["head"] * (family.model_type == "llama"))
    if kind == "lookup":
        lookups, longest = draw.choice((1, 3, 10)), draw.choice((1, 2, 8))
        return {"prompt_lookup_num_tokens": lookups, "max_matching_ngram_size": longest}
    if kind == "twin":
        assistant = family.build(family.attentions[0])
        assistant.load_state_dict(model.state_dict(), strict=False)
        with torch.no_grad():
            head = assistant.get_output_embeddings().weight
            head += draw.choice((0, 0.02)) * torch.randn_like(head)
    elif kind == "head":
        assistant = tiny_eagle3(eagle_aux_hidden_state_layer_ids=[0, 0, 1])
    else:
        assistant = tiny_model(draw.choice(("mistral", "lfm2")))
    return {"assistant_model": assistant, "num_assistant_tokens": draw.choice((1, 2, 4))}
