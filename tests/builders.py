"""Tiny tokenizers, models and data for the tests."""

import datetime
import json
import os
import random
import shutil

import jax
import numpy as np
import safetensors.numpy
import scipy.special
import tokenizers
from transformers import PreTrainedTokenizerFast

from jaxdistill.config import load_config
from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.messages import Message
from jaxdistill.data.shared_prefixes import expand_sequences
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.sharding import MeshShape
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.training.preparation import prepare_training

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
WORDS = ("red", "green", "blue", "one", "two", "three", "cat", "dog", "bird", "up")
DATE = datetime.date(2020, 2, 3)
WEATHER = {"name": "weather", "description": "Looks up.", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "北京", "days": 2}}
TOOL_ROW = {  # as `transformers` takes it
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        {"role": "system", "content": "up"},
        {"role": "user", "content": "one"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00001", "type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "sunny", "name": "weather", "tool_call_id": "call00001"},
        {"role": "assistant", "content": "blue"},
    ],
}


def make_tokenizer(template=CHATML, special=SPECIAL, added=(), **named_tokens):
    """Byte-level BPE, with a merge of two line breaks so that seams can go wrong."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=list(special),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [*WORDS, "user", "assistant", "\n\n"]
    backend.train_from_iterator([*words, *(f" {word}" for word in WORDS)], trainer)
    backend.add_tokens(list(added))
    named_tokens.setdefault("eos_token", special[0])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named_tokens)


def make_chat_format(tokenizer=None, **variables):
    return ChatFormat(tokenizer or make_tokenizer(), DATE, variables)


def encode(chat, *turns):
    """Encodes alternating user and assistant turns."""
    roles = ["user", "assistant"] * len(turns)
    messages = [Message(r, text, r == "assistant") for r, text in zip(roles, turns, strict=False)]
    return encode_messages(chat, messages)


def encode_messages(chat, messages):
    [suffixes] = chat.encode_suffixes([chat.render_turns(messages)])
    return list(expand_sequences(suffixes))


def decode_targets(chat, example):
    """The text of each stretch of targets."""
    stretches = []
    for ids, is_response in example:
        edges = np.flatnonzero(np.diff(is_response, prepend=False, append=False)).reshape(-1, 2)
        stretches += [chat.tokenizer.decode(ids[start:end]) for start, end in edges]
    return stretches


def make_model_config(**changes):
    return {
        "model_type": "llama",
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    } | changes


def make_llama_weights(config, seed):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    kv = width * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_model(directory, tokenizer, seed=0, **changes):
    config = make_model_config(**changes)
    tokenizer.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(make_llama_weights(config, seed), directory / "model.safetensors")
    return directory


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_echo_rows(count, seed=0):
    """Distinct prompts of uneven length, each answered by its words in reverse."""
    rng = random.Random(seed)
    prompts = {}
    while len(prompts) < count:
        prompts[tuple(rng.choices(WORDS, k=rng.randint(1, 9)))] = None
    return [{"prompt": " ".join(words), "response": " ".join(words[::-1])} for words in prompts]


def make_preference_rows(count, seed=0):
    """The chosen reply starts with a colour, and the rejected one with an animal."""
    rng = random.Random(seed)

    def reply(first_words):
        return " ".join([rng.choice(first_words), *rng.choices(WORDS, k=rng.randint(0, 4))])

    return [
        {"prompt": row["prompt"], "chosen": reply(WORDS[:3]), "rejected": reply(WORDS[6:9])}
        for row in make_echo_rows(count, seed)
    ]


def build_fixtures(directory):
    """A base student with no template, and an instruct teacher that pads with its end token.

    The rollout_model is a student for rollouts: its replies end, at uneven lengths.
    """
    write_model(directory / "student", make_tokenizer(template=None))
    write_model(
        directory / "teacher",
        make_tokenizer(eos_token="<|im_end|>", pad_token="<|im_end|>"),
        seed=1,
        hidden_size=48,
        vocab_size=328,
        tie_word_embeddings=False,
    )
    boost_stop_tokens(write_model(directory / "rollout_model", make_tokenizer(), seed=2))
    rows = make_echo_rows(26)
    settings = {
        "student": {"model": str(directory / "student")},
        "teacher": {"model": str(directory / "teacher")},
        "data": {
            "train": str(write_jsonl(directory / "train.jsonl", rows[:20])),
            "eval": str(write_jsonl(directory / "eval.jsonl", rows[20:])),
        },
        "train": {"steps": 8, "batch_size": 5, "eval_every": 4, "microbatch_tokens": 32},
        "optimizer": {"learning_rate": 1e-2},
    }
    (directory / "config.yaml").write_text(json.dumps(settings))
    return directory


def configure(fixture_directory, run_dir, *overrides):
    return load_config(fixture_directory / "config.yaml", [f"output_dir={run_dir}", *overrides])


def make_offline_environment(cache):
    return os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HUB_OFFLINE": "1"}


def make_mesh(**sizes):
    return Hardware.detect().create_mesh(MeshShape(**sizes or {"fsdp": jax.device_count()}))


def make_job(config, hardware=None):
    hardware = Hardware.from_name(hardware) if hardware else Hardware.detect()
    return prepare_training(config, hardware, ResolvedInputs(), lambda _: None)


def read_outcome(result):
    return drop_timings(result.metrics), read_weights(result.model_dir)


def boost_stop_tokens(directory):
    """Has a random model end its replies now and then, on either of its two end tokens."""
    weights = read_weights(directory)
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    weights["model.embed_tokens.weight"][:, 0] = 1  # a channel that is always on
    weights["model.embed_tokens.weight"][[0, 2], 0] = 7
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    return directory


def change_one_weight(directory):
    weights = read_weights(directory)
    weights["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    return directory


def write_head(directory, changed_row=None):
    """Store a copy of the embeddings as the LM head, with `changed_row` negated."""
    weights = read_weights(directory)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    if changed_row is not None:
        weights["lm_head.weight"][changed_row] *= -1
    safetensors.numpy.save_file(weights, directory / "model.safetensors")


def write_adapter(directory, **settings):
    """Add a PEFT adapter for the second layer's `up_proj`, and return its weight update."""
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.1.mlp.up_proj"
    a, b = (rng.normal(0, 0.2, shape).astype(np.float32) for shape in [(2, 32), (48, 2)])
    tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    safetensors.numpy.save_file(tensors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return 3 * b @ a


def compute_log_probs(model, ids, vocabulary, temperature=1.0):
    """Each position's next-token distribution, from one plain pass over one sequence."""
    length = -(-len(ids) // 64) * 64
    hidden = _hidden(model, np.resize(ids, (1, length)))[0, : len(ids)]
    logits = np.float64(hidden) @ np.float64(model.head_VD)[:vocabulary].T
    return scipy.special.log_softmax(logits / temperature, axis=1)


@jax.jit
def _hidden(model, tokens):
    return model(tokens, np.arange(tokens.shape[1])[None], np.float32)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


def read_weights(model_dir):
    return safetensors.numpy.load_file(model_dir / "model.safetensors")


def drop_timings(lines):
    return [{k: v for k, v in line.items() if "_second" not in k} for line in lines]


def list_saved_steps(run_dir):
    return sorted(int(p.name) for p in (run_dir / "checkpoints").iterdir() if p.name.isdigit())


def rewind(run_dir, step):
    """Leaves a finished run's folder as if nothing after `step` had been saved."""
    shutil.rmtree(run_dir / "model")
    for later in list_saved_steps(run_dir):
        if later > step:
            shutil.rmtree(run_dir / "checkpoints" / str(later))
