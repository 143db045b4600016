import fnmatch
import re
from pathlib import Path

import pytest

from jaxdistill.config import load_config
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.keys import list_fields
from jaxdistill.config.loading import dump_config
from jaxdistill.config.schema import FREE_ON_RESUME
from jaxdistill.storage.manifest import compare_configs
from jaxdistill.utils.errors import UserError

MINIMAL_CONFIG = "output_dir: out\nstudent: {model: small}\ndata: {train: a.jsonl}\n"


@pytest.fixture
def load_text(tmp_path):
    def load_text(*overrides, text=MINIMAL_CONFIG):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
        return load_config(tmp_path / "config.yaml", overrides)

    return load_text


def test_a_file_overrides_its_base_and_the_command_line_overrides_both(load_text, tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/root.yaml").write_text(MINIMAL_CONFIG + "train: {steps: 5, batch_size: 2}")
    (tmp_path / "common/base.yaml").write_text("base: root.yaml\nseed: 1")
    text = "\ufeffbase: common/base.yaml\r\nseed: 2\r\noptimizer: {options: {eps: 1e-6}}"
    config = load_text("train.epochs=3", "data.train=[b.csv, {path: c.csv}]", text=text)
    assert (config.seed, config.optimizer.options) == (2, {"eps": 1e-6})
    assert (config.train.steps, config.train.epochs, config.train.batch_size) == (None, 3, 2)
    assert [source.path for source in config.data.train] == ["b.csv", "c.csv"]


@pytest.mark.parametrize(
    "text",
    [r"Note: use \boxed{} # always", "${oc.env:HOME}", "007", "[INST]", "no", "a=b", "蒸馏\n"],
)
def test_a_string_is_preserved_by_an_override_and_a_dump(load_text, text):
    config = load_text(f"data.system_prompt={text}")
    assert config.data.system_prompt == text
    assert load_text(text=dump_config(config)) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "train.step: no such key; did you mean train.steps?"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.batch_size=0", "train.batch_size: should be greater than 0"),
        ("optimizer.learning_rate=.nan", "optimizer.learning_rate: should be a finite number"),
        ("train={steps: 1, epochs: 1}", "train: set steps or epochs, not both"),
        ("teacher=big", "teacher: should be a section (see --help), not 'big'"),
        ("teacher.revision=main", "teacher.model: this key is required"),
        ("objective.beta=0.1", "beta=0.1 requires dpo, or kd or gkd with divergence: jsd"),
        ("data.train=[a, {path: b, weight: 2}]", "set a weight for every source"),
        ("mesh={data: -1, fsdp: -1}", "mesh: sizes must be positive, except that one may be -1"),
        ("export.checkpoint=best", "needs data.eval"),
        ("output_dir=s3://bucket/run", "output_dir: must be a local path or a gs:// address"),
        ("distributed.process_id=1", "set all of coordinator, num_processes and process_id"),
        (
            "data.eval.split=test",
            "data.eval.0.path: this key is required, as in 'data.train={path: NAME",
        ),
        ("steps", "not of the form key=value"),
    ],
)
def test_an_invalid_override_error_names_its_key(load_text, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_text(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_CONFIG + "seed: 1\nseed: 2", 'duplicate key "seed"'),
        ("a: [", "line 1"),
        (MINIMAL_CONFIG + "train.steps: 3", "nest the keys"),
        (
            MINIMAL_CONFIG.replace("a.jsonl", r'a.jsonl, system_prompt: "\boxed"'),
            "use single quotes",
        ),
        ("", "must contain a mapping"),
        ("base: config.yaml", "inherits from itself"),
        ("base: missing.yaml", "missing.yaml: No such file"),
        pytest.param("#" * 1_000_001, "at most 1,000,000 bytes", id="huge"),
    ],
)
def test_an_invalid_file_error_states_the_cause(load_text, text, message):
    with pytest.raises(UserError, match=message):
        load_text(text=text)


def test_a_data_source_inherits_nothing_from_the_one_that_it_replaces(load_text):
    config = load_text("data.train={path: a/b, split: test}", "data.train={path: c/d}")
    assert config.data.train[0].split is None


def test_only_keys_that_change_the_result_count_as_differences(load_text):
    mutable = "mesh.tensor=2", "train.remat=true", "checkpoint.every=1", "output_dir=moved"
    assert compare_configs(load_text(), load_text(*mutable, "seed=1", "teacher.model=big")) == [
        "seed is 1, expected 0",
        'teacher.model is "big", expected null',
        'teacher.init is "pretrained", expected null',
    ]
    keys = dict(list_fields()) | dict(list_fields(EvaluationConfig))
    assert all(fnmatch.filter(keys, pattern) for pattern in FREE_ON_RESUME)
    domain_teacher = "teachers.cache.model=big"
    assert (
        compare_configs(
            load_text(domain_teacher), load_text(domain_teacher, "teachers.cache.cache=false")
        )
        == []
    )
    assert compare_configs(load_text(domain_teacher), load_text("teachers.cache.model=small"))


@pytest.mark.parametrize("path", sorted(Path("configs").glob("*.yaml")), ids=str)
def test_shipped_configs_load_and_their_data_exists(path):
    assert all(Path(source.path).is_file() for source in load_config(path).data.train)
