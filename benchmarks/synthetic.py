"""Models with the shapes of Qwen2.5 and no weights, and random text of an exact length."""

import json
from pathlib import Path

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
SHAPES = {
    "7B": (152_064, 3584, 18_944, 28, 28, 4, False),
    "1.5B": (151_936, 1536, 8960, 28, 12, 2, True),
    "small": (1024, 64, 96, 2, 4, 2, False),
    "tiny": (1000, 32, 48, 2, 2, 1, True),
}
_SPECIAL = ["<|im_start|>", "<|im_end|>", "<unk>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEMPLATE_TOKENS, _PROMPT_FRACTION = 6, 1 / 64


def write_model(directory: Path, shape: str, word_count: int) -> Path:
    """Write a config, and a tokenizer with one token for each integer below `word_count`."""
    names = [*_SPECIAL, "user", "assistant", *map(str, range(word_count))]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, eos_token=_SPECIAL[1]
    ).save_pretrained(directory)
    config = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config |= {"model_type": "qwen2", "max_position_embeddings": 32_768, "eos_token_id": 1}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def generate_rows(count: int, length: int, word_count: int) -> list[dict[str, str]]:
    """Return questions and answers that have `length` tokens after the chat template."""
    texts = np.random.default_rng(0).integers(word_count, size=(count, length - _TEMPLATE_TOKENS))
    split = round(length * _PROMPT_FRACTION)
    return [
        {"question": " ".join(text[:split]), "answer": " ".join(text[split:])}
        for text in texts.astype(str)
    ]
