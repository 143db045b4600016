"""Reading and writing model directories. tests/reference has the parity with `transformers`."""

import json
import re
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxdistill.models.families import read_context_length, read_decoder_config
from jaxdistill.models.flops import count_forward_flops
from jaxdistill.models.safetensors_io import check_tensors, load_weights, save_weights
from jaxdistill.models.source import ModelSource
from jaxdistill.models.stored_tensors import StoredTensors
from jaxdistill.models.weights import (
    build_abstract_model,
    get_named_weights,
    initialize_weights,
    is_matrix,
    replace_weights,
)
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from tests.builders import (
    SPECIAL,
    encode,
    make_job,
    make_llama_weights,
    make_mesh,
    make_model_config,
    make_tokenizer,
    write_model,
)

GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 8,
    "sliding_window": 3,
    "sliding_window_pattern": 2,
}


def make_abstract_model(**overrides):
    config = read_decoder_config(make_model_config(**overrides))
    return build_abstract_model(config, make_mesh(), jnp.float32)


def make_random_model(**overrides):
    model = make_abstract_model(**overrides)
    weights = initialize_weights(get_named_weights(model), model.config, jax.random.key(0))
    return replace_weights(model, weights)


def open_tensors(directory, **overrides):
    model = make_abstract_model(**overrides)
    source = ModelSource("local", None, directory)
    files = source.fetch_files(source.list_weight_files())
    tensors = StoredTensors(files, model.config.tied_head, is_nested=False)
    check_tensors(tensors, model)
    return tensors


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({**GEMMA, "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({**GEMMA, "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({**GEMMA, "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({**GEMMA, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_unsupported_config_field_is_rejected_by_name(overrides, name):
    with pytest.raises(UserError, match=name):
        read_decoder_config(make_model_config(**overrides))


@pytest.mark.parametrize(
    ("rope_type", "configured", "expected"),
    [("yarn", 32_768, 131_072), ("yarn", 200_000, 200_000), ("linear", 32_768, 32_768)],
)
def test_yarn_extends_the_context_length(rope_type, configured, expected):
    scaling = {"type": rope_type, "factor": 4.0, "original_max_position_embeddings": 32_768}
    config = make_model_config(rope_scaling=scaling, max_position_embeddings=configured)
    assert read_context_length(config) == expected


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_sharded_weights_round_trip(tmp_path, eight_devices, dtype):
    eight_devices()
    model = make_random_model(tie_word_embeddings=False)
    save_weights(model, tmp_path, dtype, shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = jax.tree.map(lambda weight: np.array(weight, dtype).astype(np.float32), model)
    shapes = get_named_weights(make_abstract_model(tie_word_embeddings=False))
    loaded = load_weights(open_tensors(tmp_path, tie_word_embeddings=False), shapes)
    chex.assert_trees_all_equal(jax.device_get(loaded), get_named_weights(expected))


def test_loading_holds_no_full_copy_in_host_memory(tmp_path, eight_devices, monkeypatch):
    eight_devices()
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}
    weights = make_llama_weights(make_model_config(**shape), seed=0)
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    tensors, shapes = (
        open_tensors(tmp_path, **shape),
        get_named_weights(make_abstract_model(**shape)),
    )
    # A CPU device may adopt the host's buffer; an accelerator copies it, as this does.
    make_array = jax.make_array_from_callback
    monkeypatch.setattr(jax, "make_array_from_callback", lambda *args: make_array(*args) * 1)
    tracemalloc.start()
    load_weights(tensors, shapes)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(weight.nbytes for weight in weights.values()) / 2


def test_random_initialization_matches_transformers():
    model = make_random_model(attention_bias=True, initializer_range=0.05)
    weights = jax.device_get(get_named_weights(model))
    assert (weights["layers.input_layernorm.weight"] == 1).all()
    assert not weights["layers.self_attn.q_proj.bias"].any()
    gate, up = weights["layers.mlp.gate_proj.weight"], weights["layers.mlp.up_proj.weight"]
    assert gate.std() == pytest.approx(0.05, rel=0.05)
    assert not np.allclose(gate, up)


def test_gemma_norms_are_initialized_to_zero_and_have_no_weight_decay():
    weights = jax.device_get(get_named_weights(make_random_model(**GEMMA)))
    norms = {name for name in weights if "norm" in name}
    assert len(norms) == 7
    assert norms == {name for name in weights if not weights[name].any()}
    assert norms == {name for name in weights if not is_matrix(name)}


def test_flops_count_only_the_pairs_within_a_window():
    positions = np.arange(6)[None]  # 21 pairs, of which a window of 3 leaves 15
    models = (make_abstract_model(**GEMMA | {"sliding_window": size}) for size in (6, 3))
    wide_flops, narrow_flops = (count_forward_flops(m, positions, positions) for m in models)
    # One local layer: two products over 8 heads with head_dim 8.
    assert wide_flops - narrow_flops == 6 * 2 * 2 * 8 * 8


def test_gemma_image_token_needs_no_embedding_and_is_never_encoded(configure, tmp_path):
    tokenizer = make_tokenizer()
    token_count = len(tokenizer)
    tokenizer.add_tokens("<image_soft_token>", special_tokens=True)
    small = write_model(tmp_path / "small", tokenizer, vocab_size=token_count)
    large = write_model(tmp_path / "large", tokenizer)
    job = make_job(configure(f"student.model={small}", f"teacher.model={large}"))
    assert job.train_step.head.vocab_size == token_count
    [(ids, _)] = encode(job.models.chat, "up <image_soft_token>", "<image_soft_token>")
    assert ids.max() < token_count
    write_model(small, tokenizer, vocab_size=token_count - 1)
    with pytest.raises(
        UserError, match=f"vocab_size is {token_count - 1}, but the tokenizer has {token_count}"
    ):
        make_job(configure(f"student.model={small}", f"teacher.model={large}"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.norm.weight", None, "model.norm.weight is missing"),
        ("model.norm.weight", np.ones(33, np.float32), "has shape [33]; config.json requires [32]"),
        ("model.norm.weight", np.ones(32, np.int8), "quantized"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(32, np.float32), "defines no such weight"),
    ],
)
def test_weights_that_do_not_match_their_config_are_rejected(tmp_path, name, value, message):
    weights = make_llama_weights(make_model_config(), seed=0) | {name: value}
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=re.escape(message)):
        open_tensors(tmp_path)


def test_different_tokenizers_are_rejected_before_weights_are_read(configure, tmp_path):
    teacher = write_model(tmp_path / "teacher", make_tokenizer(special=(*SPECIAL[:2], "<|stop|>")))
    (teacher / "model.safetensors").write_text("unreadable")
    with pytest.raises(UserError, match=r"'<\|im_end\|>' is 2 for the student and missing"):
        train(configure(f"teacher.model={teacher}"))
    assert not (tmp_path / "run").exists()


def test_ordinary_token_in_eos_token_id_is_not_a_stop_token(configure, tmp_path):
    model = write_model(tmp_path / "model", make_tokenizer(), eos_token_id=[0, 70])
    assert make_job(configure(f"student.model={model}")).models.stop_token_ids == (2, 0)


def test_same_vocabulary_with_different_splitting_is_rejected(configure, tmp_path):
    teacher = write_model(tmp_path / "teacher", make_tokenizer())
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Lowercase"}
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="'T' against 't'"):
        train(configure(f"teacher.model={teacher}"))
