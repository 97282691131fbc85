"""A checkpoint of a tiny chat model, whose tokens are words."""

import tokenizers
import transformers
from tiny_models import SIZES, tiny_model

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def tiny_tokenizer(chat_template=TEMPLATE):
    words = [*_SPECIAL.values(), "system", "user", "assistant"]
    words += [f"w{index}" for index in range(len(words), SIZES["vocab_size"])]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat_template, padding_side="left", **_SPECIAL
    )


def save_tiny_chat(folder, chat_template=TEMPLATE, **changes):
    model = tiny_model("llama", num_hidden_layers=1, **changes)
    model.lm_head.weight.data[: len(_SPECIAL)] = 0  # It speaks only words.
    tokenizer = tiny_tokenizer(chat_template)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
