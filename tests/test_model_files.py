"""Model files on a fake Hub, partially downloaded, or in unsupported formats."""

import hashlib
import http.server
import json
import re
import runpy
import shutil
import threading
import types

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxdistill.storage.hub
from jaxdistill import api
from jaxdistill.config.common import ModelConfig
from jaxdistill.models.metadata import save_metadata, update_json
from jaxdistill.models.safetensors_io import save_weights
from jaxdistill.models.spec import ModelSpec, resolve_chat_format
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError
from tests.builders import DATE, read_weights, write_adapter, write_head
from tests.test_models import make_random_model

MODEL_NAME, OLD_COMMIT, NEW_COMMIT = "someone/model", "1" * 40, "2" * 40
BASE_NAME = "someone/base"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def resolve_model(name, role="student", **settings):
    return ModelSpec.resolve(
        role, ModelConfig(model=str(name), **settings), jnp.float32, ResolvedInputs()
    )


def validate_model(name, **settings):
    model = resolve_model(name, **settings)
    assert model.fingerprint
    return model


def get_error_message(name, **settings):
    with pytest.raises(UserError) as caught:
        validate_model(name, **settings)
    return str(caught.value)


class FakeHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves the directories in `server.commits` as one model's history."""

    def do_GET(self):
        pattern = r"(?:/api/models)?/(\w+/\w+)(?:/(\w+)/(\w+)/?([^?]*))?"
        repo, verb, revision, file = re.match(pattern, self.path).groups()
        commit = {None: NEW_COMMIT, "main": NEW_COMMIT, "v1": OLD_COMMIT}.get(revision, revision)
        directory = self.server.commits.get(commit)
        if repo == BASE_NAME:
            commit, directory = OLD_COMMIT, self.server.base
        if repo not in (MODEL_NAME, BASE_NAME):
            self.write_response(404, {"X-Error-Code": "RepoNotFound"})
        elif directory is None:
            self.write_response(404, {"X-Error-Code": "RevisionNotFound"})
        elif verb == "tree":
            files = [
                {
                    "type": "file",
                    "path": path.name,
                    "size": path.stat().st_size,
                    "oid": hash_file(path),
                }
                for path in directory.iterdir()
            ]
            self.write_response(200, {}, json.dumps(files).encode())
        elif verb != "resolve":
            self.write_response(200, {}, json.dumps({"id": MODEL_NAME, "sha": commit}).encode())
        elif self.server.is_gated:
            self.write_response(401, {"X-Error-Code": "GatedRepo"})
        else:
            if self.headers.get("Range") != "bytes=0-100000":  # a safetensors header
                self.server.fetched.add(file)
            headers = {"X-Repo-Commit": commit, "ETag": hash_file(directory / file)}
            self.write_response(200, headers, (directory / file).read_bytes())

    do_HEAD = do_GET

    def write_response(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def hash_file(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@pytest.fixture
def directory(fixture_directory, tmp_path):
    return shutil.copytree(fixture_directory / "rollout_model", tmp_path / "model")


@pytest.fixture
def hub(fixture_directory, directory, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler)
    server.commits = {OLD_COMMIT: fixture_directory / "teacher", NEW_COMMIT: directory}
    server.base = fixture_directory / "student"
    server.is_gated, server.fetched = False, set()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def enable_offline_mode(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def shard_weights(directory):
    (directory / "model.safetensors").unlink()
    save_weights(make_random_model(), directory, jnp.float32, "50KB")
    return sorted(directory.glob("model-*"))


def test_a_huge_hub_timeout_does_not_overflow(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    runpy.run_path(jaxdistill.storage.hub.__file__)
    assert validate_model(MODEL_NAME).source.commit == NEW_COMMIT


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    models = [
        validate_model(MODEL_NAME, revision=revision) for revision in (None, "v1", OLD_COMMIT)
    ]
    assert [model.source.commit for model in models] == [NEW_COMMIT, OLD_COMMIT, OLD_COMMIT]
    assert [model.abstract.config.hidden_size for model in models] == [32, 48, 48]
    for revision in "v2", "3" * 40:
        assert f"has no branch, tag or commit '{revision}'" in get_error_message(
            MODEL_NAME, revision=revision
        )


def test_missing_and_gated_model_errors_explain_authentication(hub):
    assert "If it is private, sign in with `hf auth login`" in get_error_message("someone/other")
    hub.is_gated = True
    assert "is gated: accept its terms" in get_error_message(MODEL_NAME)


def test_only_required_files_are_downloaded_and_only_once(hub, directory, capsys):
    shards = shard_weights(directory)
    for name in "pytorch_model.bin", "consolidated.safetensors", "modeling.py":
        (directory / name).write_text("unused")
    capsys.readouterr()
    validate_model(MODEL_NAME)
    assert "Fetching" in capsys.readouterr().err
    assert {file.name for file in shards} < hub.fetched
    assert not any((directory / name).read_bytes() == b"unused" for name in hub.fetched)
    hub.fetched.clear()
    validate_model(MODEL_NAME)
    assert (capsys.readouterr().err, hub.fetched) == ("", set())


def test_offline_mode_resolves_only_cached_models(hub, monkeypatch, tmp_path):
    fingerprint = validate_model(MODEL_NAME).fingerprint
    resolve_model(MODEL_NAME, revision="v1")  # all but its weights
    enable_offline_mode(monkeypatch)
    advice = "is not in the cache, and HF_HUB_OFFLINE is set"
    for _ in "with the Hub's lists of files", "without, as transformers leaves a cache":
        assert validate_model(MODEL_NAME).fingerprint == fingerprint
        assert advice in get_error_message(MODEL_NAME, revision="v1")
        assert advice in get_error_message("someone/other")
        for listing in (tmp_path / "cache").glob("*/trees/*"):
            listing.unlink()


def test_cached_model_resolves_when_the_hub_is_unreachable(hub):
    fingerprint = validate_model(MODEL_NAME).fingerprint
    hub.shutdown()
    hub.server_close()
    assert validate_model(MODEL_NAME).fingerprint == fingerprint
    assert "the Hub cannot be reached" in get_error_message(MODEL_NAME, revision="v1")


@pytest.mark.parametrize("is_on_the_hub", [False, True])
@pytest.mark.parametrize(
    ("file", "has_config", "advice"),
    [
        ("pytorch_model.bin", True, "only pickled weights, which can run code and are never read"),
        ("model-Q4_K_M.gguf", False, "only GGUF weights"),
        ("adapter_config.json", False, "only a PEFT adapter"),
        ("model-00001-of-00002.safetensors", True, "shards but no model.safetensors.index.json"),
        ("README.md", True, "set init: random"),
        ("README.md", False, "has no config.json"),
    ],
)
def test_unsupported_formats_are_reported_and_never_downloaded(
    hub, directory, is_on_the_hub, file, has_config, advice
):
    (directory / "model.safetensors").rename(directory / file)
    if not has_config:
        (directory / "config.json").unlink()
    assert advice in get_error_message(MODEL_NAME if is_on_the_hub else directory)
    assert file not in hub.fetched


def test_incomplete_download_error_names_the_file(directory):
    first, *_, last = shard_weights(directory)
    last.write_bytes(last.read_bytes()[:-1])
    assert f"{last} is truncated or corrupt: download it again" in get_error_message(directory)
    last.unlink()
    assert f"has no {last.name}: download it again" in get_error_message(directory)
    for file in first, directory / "tokenizer.json":
        file.write_text(LFS_POINTER)
        assert f"{file} is a Git LFS pointer: run `git lfs pull`" in get_error_message(directory)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "fp8"])
def test_quantization_config_is_rejected(directory, method):
    update_json(directory / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(UserError, match=rf"quantized \({method}\): use the unquantized model"):
        resolve_model(directory)


@pytest.mark.parametrize(("name", "dtype"), [("qweight", np.int32), ("weight", jnp.float8_e4m3fn)])
def test_quantized_weights_without_quantization_config_are_rejected(directory, name, dtype):
    weights, module = read_weights(directory), "model.layers.0.mlp.up_proj"
    weights[f"{module}.{name}"] = weights.pop(f"{module}.weight").astype(dtype)
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    assert "use the unquantized model" in get_error_message(directory)


def test_remote_code_is_neither_run_nor_referenced_in_an_export(directory, tmp_path):
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_json(directory / "config.json", auto_map={"AutoConfig": "custom.Config"})
    update_json(
        directory / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Words"]}
    )
    model = validate_model(directory)
    save_metadata(tmp_path / "export", model.hf_config, {}, model.tokenizer, [2])
    assert not any("auto_map" in file.read_text() for file in (tmp_path / "export").iterdir())
    update_json(directory / "config.json", model_type="custom")
    assert "'custom' needs remote code, which is never run" in get_error_message(directory)
    assert not (tmp_path / "ran").exists()


def test_template_origin_names_the_teachers_domain(fixture_directory):
    directories = {
        "student": fixture_directory / "student",
        "teachers.chat": fixture_directory / "teacher",
    }
    models = [resolve_model(directory, role) for role, directory in directories.items()]
    _, origin = resolve_chat_format(models, None, {}, DATE)
    assert origin == "the chat teacher's"


def set_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free_bytes))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_weights_are_downloaded_only_if_the_disk_has_space(hub, directory, monkeypatch, is_sharded):
    files = shard_weights(directory) if is_sharded else [directory / "model.safetensors"]
    byte_count = sum(file.stat().st_size for file in files)
    set_free_bytes(monkeypatch, byte_count - 1)
    assert re.search(
        r"student.model: \d+kB to download .* Set HF_HUB_CACHE", get_error_message(MODEL_NAME)
    )
    assert not hub.fetched & {file.name for file in files}
    set_free_bytes(monkeypatch, byte_count)
    fingerprint = validate_model(MODEL_NAME).fingerprint
    set_free_bytes(monkeypatch, 0)
    assert validate_model(MODEL_NAME).fingerprint == fingerprint


def test_bytes_that_another_process_has_downloaded_are_not_counted(hub, tmp_path):
    [before] = resolve_model(MODEL_NAME).list_downloads()
    [blobs] = (tmp_path / "cache").glob("models--*/blobs")
    (blobs / "0.incomplete").write_bytes(np.random.default_rng(0).bytes(65_536))
    [after] = resolve_model(MODEL_NAME).list_downloads()
    assert before.byte_count - after.byte_count == pytest.approx(65_536, abs=8192)


def test_plan_and_train_count_all_models_before_any_download(
    hub, fixture_directory, configure, monkeypatch, capsys
):
    sizes = [
        (fixture_directory / name / "model.safetensors").stat().st_size
        for name in ("rollout_model", "teacher")
    ]
    config = configure(
        f"student.model={MODEL_NAME}", f"teacher.model={MODEL_NAME}", "teacher.revision=v1"
    )
    for free_bytes, is_insufficient in (sum(sizes), False), (sum(sizes) - 1, True):
        set_free_bytes(monkeypatch, free_bytes)
        api.plan(config)
        output = " ".join(capsys.readouterr().out.split())
        assert f"Disk {sum(sizes) / 1000:.0f}kB to download" in output
        assert ("NOT enough" in output) == is_insufficient
    with pytest.raises(UserError, match="NOT enough"):
        api.train(config)
    assert "model.safetensors" not in hub.fetched


def test_a_tied_hub_model_is_downloaded_early_only_if_it_stores_a_head(
    hub, fixture_directory, directory, configure
):
    write_head(directory, changed_row=319)
    api.plan(configure(f"student.model={MODEL_NAME}"))
    assert resolve_model(BASE_NAME).abstract.config.tied_head
    assert "model.safetensors" not in hub.fetched
    assert not validate_model(MODEL_NAME).abstract.config.tied_head


def test_a_hub_adapter_applies_to_the_base_that_it_names(hub, fixture_directory, directory):
    update = write_adapter(directory, base_model_name_or_path=BASE_NAME)
    model = validate_model(MODEL_NAME)
    base = read_weights(fixture_directory / "student")["model.layers.1.mlp.up_proj.weight"]
    loaded = model.pretrained.tensors.read("model.layers.1.mlp.up_proj.weight", np.s_[:, :])
    np.testing.assert_allclose(loaded, base + update, atol=1e-6)
