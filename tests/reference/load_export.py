"""Prints what the importable `transformers` reads from each export named on the command line."""

import json
import sys

import transformers

TEXT = "one  two 12345.6\n\n\tnaïve 蒸馏 it 's . <|im_start|>cat<|im_end|> <think>"
CONVERSATION = [{"role": "user", "content": TEXT}]


def describe_tokenizer(tokenizer):
    ids = tokenizer.encode(TEXT)
    return {
        "encoding": dict(tokenizer(TEXT)),
        "size": len(tokenizer),
        "special_ids": sorted(tokenizer.all_special_ids),
        "eos_token_id": tokenizer.eos_token_id,
        "decoded": tokenizer.decode(ids, skip_special_tokens=True),
        "prompt": tokenizer.apply_chat_template(
            CONVERSATION, add_generation_prompt=True, tokenize=False
        ),
        "prompt_ids": tokenizer.apply_chat_template(
            CONVERSATION, add_generation_prompt=True, return_dict=False
        ),
    }


def describe_export(directory):
    config = transformers.AutoConfig.from_pretrained(directory).to_dict()
    return {
        "tokenizer": describe_tokenizer(transformers.AutoTokenizer.from_pretrained(directory)),
        "rope": {key: value for key, value in config.items() if key.startswith("rope_")},
    }


if __name__ == "__main__":
    exports = {directory: describe_export(directory) for directory in sys.argv[1:]}
    print(json.dumps({"version": transformers.__version__, "exports": exports}))
