import collections
import dataclasses
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

# Set before any import reads them. Workers and subprocesses inherit them, and share the cache.
if "JAXDISTILL_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxdistill-tests-")
    os.environ["JAXDISTILL_TEST_CACHE"] = _cache.name
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_COMPILATION_CACHE_DIR=os.environ["JAXDISTILL_TEST_CACHE"],
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    # Tiny models take far longer to compile than to run. The reference tests turn this off.
    JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    # Idle threads of NumPy and PyTorch would busy-wait on the other worker's core.
    OPENBLAS_NUM_THREADS="1",
    OMP_WAIT_POLICY="PASSIVE",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import fsspec
import huggingface_hub
import hypothesis
import jax
import matplotlib
from etils.epath.backend import fsspec_backend

from jaxdistill import evaluation, sandbox
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.evaluation.responses import ResponseGenerator
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.fake_bucket import FakeBucketFileSystem

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

_MEMORY_MAPS = Path("/proc/self/maps")
_MAX_MAPPING_COUNT = 20_000  # Linux allows 65,530, and one test can add tens of thousands


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the modules by estimated duration, longest first, so that workers finish together."""
    costs = collections.Counter()
    for item in items:
        costs[item.path] += (
            10 if item.get_closest_marker("slow") else "fixture_directory" in item.fixturenames
        )
    items.sort(key=lambda item: -costs[item.path])


def pytest_collection_finish(session):
    gc.freeze()  # or every full collection traverses the imported modules
    # Hypothesis finds references with `gc.get_referrers`, which skips frozen objects.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def _detect_first_devices(detect=Hardware.detect):
    """Limit `Hardware.detect` to the patched `jax.device_count()`."""
    count = jax.device_count()
    return dataclasses.replace(detect(), device_count=count, devices=jax.devices()[:count])


@pytest.fixture(autouse=True, scope="session")
def _one_device_and_no_hub(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_count", lambda *_: 1)
        patch.setattr(Hardware, "detect", _detect_first_devices)
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # it follows XDG_CACHE_HOME
        patch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())  # so does the font cache
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Drawing takes a second a run. The commands' own processes, and recipes, still do.
        for module in "training.run", "evaluation.run":
            patch.setattr(f"jaxdistill.{module}.write_report", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def _limit_memory_mappings():
    """Compiled programs hold memory mappings, and the process crashes when it runs out of them."""
    start_time = time.monotonic()
    yield
    may_have_compiled = time.monotonic() - start_time > 0.2  # counting takes milliseconds
    if may_have_compiled and _MEMORY_MAPS.exists():
        mapping_count = _MEMORY_MAPS.read_bytes().count(b"\n")
        if mapping_count > _MAX_MAPPING_COUNT:
            jax.clear_caches()


@pytest.fixture
def eight_devices(monkeypatch):
    """Tests see one of the simulated devices, until they call this."""
    return lambda: monkeypatch.setattr(jax, "device_count", lambda *_: 8)


@pytest.fixture
def mesh():
    with jax.set_mesh(builders.make_mesh()):
        yield


@pytest.fixture(scope="session")
def fixture_directory(tmp_path_factory):
    """A folder with a tiny student, a tiny teacher, a data file and a config for them."""
    return builders.build_fixtures(tmp_path_factory.mktemp("fixtures"))


@pytest.fixture
def configure(fixture_directory, tmp_path):
    """Makes that config with overrides, for a run in this test's own folder."""
    return lambda *overrides: builders.configure(fixture_directory, tmp_path / "run", *overrides)


@pytest.fixture(scope="session")
def working_sandbox():
    try:
        sandbox.require()
    except UserError as error:
        if os.environ.get("JAXDISTILL_TEST_SANDBOX") == "required":
            raise
        pytest.skip(str(error))


@pytest.fixture
def evaluate(fixture_directory, tmp_path):
    """Scores the rollout_model on rows, in this test's folder `out`."""

    def evaluate(rows, name="mine", **settings):
        data = builders.write_jsonl(tmp_path / "problems.jsonl", rows)
        usual = {"model": str(fixture_directory / "rollout_model"), "output": str(tmp_path / "out")}
        usual |= {"benchmarks": {name: {"data": str(data)}}, "max_new_tokens": 10}
        return evaluation.evaluate(evaluation.EvaluationConfig(**usual | settings)).benchmarks[name]

    return evaluate


@pytest.fixture
def script(monkeypatch):
    """Has a function write the model's replies, of which those ending in … are cut.

    Returns a list that takes the conversations.
    """

    def script(function):
        asked = []

        def generate(_, conversations, **__):
            for key, messages in conversations.items():
                asked.append(messages)
                text = function(key, messages)
                yield key, {"text": text, "is_cut": text.endswith("…"), "ids": [0]}

        monkeypatch.setattr(ResponseGenerator, "generate", generate)
        return asked

    return script


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """What gs://b holds. Orbax has its own way to a bucket, so it is given the folder."""
    root = tmp_path / "cloud"

    (root / "b").mkdir(parents=True)
    monkeypatch.setitem(sys.modules, "gcsfs", None)  # so that nothing can reach a real one
    monkeypatch.setattr(
        fsspec, "filesystem", lambda _, **options: FakeBucketFileSystem(str(root), **options)
    )
    for protocol in FakeBucketFileSystem.protocol:
        monkeypatch.setitem(fsspec.config.conf, protocol, {})
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    original = CheckpointManager.__init__
    monkeypatch.setattr(
        CheckpointManager,
        "__init__",
        lambda self, path, **options: original(
            self, root / str(path).removeprefix("gs://"), **options
        ),
    )
    monkeypatch.chdir(tmp_path)
    yield root / "b"
    fsspec_backend._get_filesystem.cache_clear()
    assert not (tmp_path / "gs:").exists()
