"""A stored head under a tied config, and an adapter beside base weights."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxdistill import api
from jaxdistill.models.metadata import update_json
from jaxdistill.models.weights import get_named_weights
from jaxdistill.storage.resolved_inputs import ResolvedInputs, use_default_inputs
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.test_model_files import get_error_message, validate_model

UP_PROJ = "model.layers.1.mlp.up_proj.weight"
SFT = "objective.name=sft", "teacher=null", "data.eval=null", "train.steps=1"


@pytest.fixture
def model_directory(fixture_directory, tmp_path):
    return shutil.copytree(fixture_directory / "rollout_model", tmp_path / "model")


@pytest.mark.parametrize("changed_row", [None, 0, 8, 319])
def test_a_head_is_untied_if_any_row_differs(model_directory, monkeypatch, changed_row):
    monkeypatch.setattr("jaxdistill.models.stored_tensors._CHUNK_ROWS", 100)
    builders.write_head(model_directory, changed_row)
    assert validate_model(model_directory).abstract.config.tied_head == (changed_row is None)


def test_an_adapter_is_merged_into_each_shard_of_a_mesh(model_directory, eight_devices):
    eight_devices()
    expected = builders.read_weights(model_directory)[UP_PROJ]
    expected += builders.write_adapter(model_directory)
    model = validate_model(model_directory).with_mesh(builders.make_mesh(fsdp=4, tensor=2))
    loaded = get_named_weights(model.load(jax.random.key(0)))["layers.mlp.up_proj.weight"]
    np.testing.assert_allclose(np.asarray(loaded)[1], expected, atol=1e-6)


def test_the_fingerprint_covers_the_adapter_and_its_config(model_directory):
    fingerprints = {validate_model(model_directory).fingerprint}
    for alpha in 6, 7:
        builders.write_adapter(model_directory, lora_alpha=alpha)
        fingerprints.add(validate_model(model_directory).fingerprint)
    file = model_directory / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert len(fingerprints | {validate_model(model_directory).fingerprint}) == 4


def test_an_export_holds_the_stored_head_and_the_merged_adapter(model_directory, configure, capsys):
    builders.write_head(model_directory, changed_row=319)
    base = builders.read_weights(model_directory)
    update = builders.write_adapter(model_directory)
    settings = f"student.model={model_directory}", *SFT, "lora={rank: 2, targets: [q_proj]}"
    export = api.train(configure(*settings)).model_dir
    output = " ".join(capsys.readouterr().out.split())
    assert "adapter is merged" in output
    assert "they are not tied" in output
    weights = builders.read_weights(export)
    np.testing.assert_allclose(weights[UP_PROJ], base[UP_PROJ] + update, atol=1e-6)
    np.testing.assert_array_equal(weights["lm_head.weight"], base["lm_head.weight"])
    assert json.loads((export / "config.json").read_bytes())["tie_word_embeddings"] is False

    with pytest.raises(UserError, match="cannot export the adapter alone"):
        api.export(export.parent, adapter=True)
    with pytest.raises(UserError, match=r"export\.adapter: cannot export the adapter alone"):
        api.plan(configure(*settings, "export.adapter=true"))
    api.plan(configure(*settings, "export.adapter=true", f"student.model={export}"))


def test_a_run_that_began_without_the_head_and_adapter_resumes_without_them(
    model_directory, configure, tmp_path, capsys
):
    builders.write_head(model_directory, changed_row=319)
    builders.write_adapter(model_directory)
    config = configure(
        f"student.model={model_directory}", *SFT, "train.steps=2", "checkpoint.every=1"
    )
    with use_default_inputs(ResolvedInputs(model_version=1)):
        expected = builders.read_weights(api.train(config).model_dir)
    assert "lm_head.weight" not in expected
    record = json.loads((tmp_path / "run/run.json").read_bytes())
    del record["pins"]["model_version"]
    update_json(tmp_path / "run/run.json", **record)
    builders.rewind(tmp_path / "run", 1)
    capsys.readouterr()
    np.testing.assert_equal(builders.read_weights(api.train(config).model_dir), expected)
    assert "adapter is ignored" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"r": 4}, "lora_A.weight has shape [2, 32]; expected [4, 32]"),
        ({"r": 0}, "r = 0"),
        ({"use_dora": True}, "lora_magnitude_vector has shape None"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_rejected(model_directory, settings, message):
    builders.write_adapter(model_directory, **settings)
    assert message in get_error_message(model_directory)


def test_an_adapter_with_unknown_or_pickled_tensors_is_rejected(model_directory):
    builders.write_adapter(model_directory)
    file = model_directory / "adapter_model.safetensors"
    safetensors.numpy.save_file({"base_model.model.score.weight": np.ones(2, np.float32)}, file)
    assert "unexpected tensor score.weight" in get_error_message(model_directory)
    file.rename(file.with_suffix(".bin"))
    assert "no adapter_model.safetensors" in get_error_message(model_directory)
