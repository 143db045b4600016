"""Overrides, flags and YAML files: which keys change, what stays text, and the size limits."""

import argparse
import functools
import json
import operator
import time

import pytest

from jaxdistill.cli.flags import ConfigFlags
from jaxdistill.config import load_config
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.loading import dump_config
from jaxdistill.recipes.reading import load_recipe
from jaxdistill.utils.errors import UserError, use_key_formatter

CONFIG = """
output_dir: out
student: {model: small}
teachers: {math: {model: a}, 2024: {model: b}}
reward: {name: 'own:reward', options: {path: a.txt, limit: 2, nested: {path: a, eval: 1}}}
objective: {options: {epochs: 2, teacher: a}}
data:
  train: {path: a/b, split: dev, columns: {prompt: q}}
  eval: c/d
validation: [gsm8k, math500]
"""
RECIPE = """
output_dir: out
inputs: {revision: null, steps: 3, options: {path: a.txt, limit: 2}, optimizer: {name: sgd}}
common: {command: train, student: {model: small}, optimizer: !input optimizer}
stages:
  teacher:
    data: {train: {path: a/b, split: dev}}
    teachers: {math: {model: a, revision: !input revision}}
    reward: {name: 'own:reward', options: !input options}
    train: {steps: !input steps}
  scores: {command: evaluate, model: !from teacher, benchmarks: [gsm8k, math500]}
"""
SCALAR_LOOKALIKES = ["0123456", "1234e56", "1.10", "0x1F", "1_000", "true", ".inf", "2024-01-05"]
PUNCTUATED_TEXTS = ["Be brief # always", "#1", "Note: be brief", "User:", "&a b", "> quoted", " a "]


@pytest.fixture
def load_text(tmp_path):
    def load_text(*overrides, text=CONFIG, loader=load_config):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
        return loader(tmp_path / "config.yaml", overrides)

    return load_text


@pytest.fixture
def load_stages(load_text):
    def load_stages(*overrides, text=RECIPE):
        recipe = load_text(*overrides, text=text, loader=load_recipe)
        return {trial.name: trial.build_config() for trial in recipe.trials}

    return load_stages


def get_value(settings, key):
    path = [int(name) if name == "0" else name for name in key.split(".")]
    return functools.reduce(operator.getitem, path, settings)


def parse_flags(*arguments):
    parser = argparse.ArgumentParser()
    flags = ConfigFlags(parser, EvaluationConfig, model={})
    namespace = parser.parse_args(["small", "--output=out", "--benchmarks=[gsm8k]", *arguments])
    with use_key_formatter(flags.format_key):
        return flags.build_config(vars(namespace))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reward.options.path", "b.txt"),
        ("reward.options.nested.path", "b.txt"),
        ("reward.options.nested.eval_share", 0.5),
        ("objective.options.steps", 3),
        ("objective.options.teachers", 3),
        ("teachers.2024.revision", "main"),
        ("data.train.0.path", "e/f"),
        ("data.train.0.columns.response", "a"),
        ("data.eval.0.split", "validation"),
        ("validation.gsm8k.limit", 10),
    ],
)
def test_an_override_changes_only_its_key(load_text, key, value):
    expected = load_text().model_dump()
    parent, _, name = key.rpartition(".")
    get_value(expected, parent)[name] = value
    override = f"{key.replace('.0.', '.')}={value}"
    assert load_text(override).model_dump() == expected
    assert load_text(override, text=dump_config(load_text())).model_dump() == expected


def test_a_file_merges_into_the_options_of_its_base(load_text, tmp_path):
    (tmp_path / "base.yaml").write_text(CONFIG)
    text = "{base: base.yaml, reward: {options: {path: b}}, objective: {options: {steps: 3}}}"
    config = load_text(text=text)
    assert (config.reward.options["path"], config.reward.options["limit"]) == ("b", 2)
    assert config.objective.options == {"epochs": 2, "teacher": "a", "steps": 3}


def test_null_removes_one_benchmark_of_a_list(load_text):
    assert list(load_text("validation.gsm8k=null").validation) == ["math500"]


@pytest.mark.parametrize("text", [*SCALAR_LOOKALIKES, *PUNCTUATED_TEXTS, "[INST]", '"a"', "~"])
def test_a_text_key_under_any_mapping_gets_the_override_as_typed(load_text, text):
    keys = "teachers.math.revision", "teachers.math.system_prompt", "rewards.math.name"
    keys += "validation.gsm8k.system_prompt", "validation.gsm8k.columns.answer"
    config = load_text(*(f"{key}={text}" for key in keys))
    assert [get_value(config.model_dump(), key) for key in keys] == [text] * len(keys)
    assert load_text(text=dump_config(config)) == config


@pytest.mark.parametrize("text", SCALAR_LOOKALIKES)
def test_text_keys_inside_yaml_keep_their_spelling(load_text, text):
    sections = {
        "teachers": f"{{{text}: {{model: {text}}}}}",
        "data": f"{{train: [{text}, {{path: a, revision: {text}}}], columns: {{ignore: {text}}}}}",
        "tools": f"[{text}]",
    }
    file_text = "".join(f"{key}: {value}\n" for key, value in sections.items())
    for config in (
        load_text(*map("=".join, sections.items())),
        load_text(text=f"output_dir: out\nstudent: {{model: small}}\n{file_text}"),
    ):
        first, second = config.data.train
        assert [config.teachers[text].model, first.path, second.revision] == [text] * 3
        assert config.data.columns.ignore == config.tools == [text]


@pytest.mark.parametrize("text", SCALAR_LOOKALIKES + PUNCTUATED_TEXTS)
def test_a_list_of_text_takes_one_item_as_typed(load_text, text):
    assert load_text(f"rollout.stop_tokens={text}").rollout.stop_tokens == [text]
    assert parse_flags(f"--stop-tokens={text}").stop_tokens == [text]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, text) for text in [*PUNCTUATED_TEXTS, "007", "- a", "0x_", "=", "{[[a]]: b}"]),
        ("3", 3),
        ("0", 0),
        ("1e-6", 1e-6),
        ("false", False),
        ("null", None),
        ("'3'", "3"),
        ("[1, a]", [1, "a"]),
        ("{1: 0.5}", {1: 0.5}),
    ],
)
def test_free_form_options_are_yaml_literals_or_text(load_text, text, expected):
    actual = load_text(f"objective.options.x={text}").objective.options["x"]
    assert (type(actual), actual) == (type(expected), expected)


def test_flags_keep_text_inside_mappings():
    config = parse_flags("--columns={answer: 007}", "--template-args={n: 2}", "--samples=02")
    assert (config.columns.answer, config.template_args, config.samples) == ("007", {"n": 2}, 2)


@pytest.mark.parametrize("text", ["0123456", "1234e56", "true", "Note: be brief # always"])
@pytest.mark.parametrize(
    "key", ["inputs.revision", "teachers.math.revision", "stages.teacher.teachers.math.revision"]
)
def test_a_recipe_override_keeps_text(load_stages, key, text):
    assert load_stages(f"{key}={text}")["teacher"].teachers["math"].revision == text


def test_a_recipe_types_inputs_and_grid_values_by_the_key_that_receives_them(load_stages):
    text = RECIPE.replace("revision: null", "revision: 0123456")
    grids = "{student.revision: [007], optimizer.learning_rate: [1e-5], size: {1e3: {seed: 2}}}"
    stages = load_stages("inputs.steps=5", f"stages.teacher.grid={grids}", text=text)
    # Stored recipes' directories spell numbers as Python does.
    config = stages["teacher/optimizer.learning_rate=1e-05/size=1000.0/student.revision=007"]
    assert (config.teachers["math"].revision, config.student.revision) == ("0123456", "007")
    assert (config.train.steps, config.optimizer.learning_rate, config.seed) == (5, 1e-5, 2)


def test_a_recipe_override_changes_only_its_key(load_stages):
    overrides = "common.optimizer.weight_decay=0.5", "inputs.optimizer={name: lion}"
    overrides += "inputs.options.path=b.txt", "data.train.path=e/f", "benchmarks.gsm8k.limit=5"
    training, scoring = load_stages(*overrides).values()
    assert (training.optimizer.name, training.optimizer.weight_decay) == ("lion", 0.5)
    assert training.reward.options == {"path": "b.txt", "limit": 2}
    assert (training.data.train[0].path, training.data.train[0].split) == ("e/f", "dev")
    limits = {name: benchmark.limit for name, benchmark in scoring.benchmarks.items()}
    assert limits == {"gsm8k": 5, "math500": None}


def test_a_recipe_keeps_the_stages_and_inputs_of_its_base(load_stages, tmp_path):
    (tmp_path / "base.yaml").write_text(RECIPE)
    stage = "{command: generate, model: a, prompt: b}"
    text = f"base: base.yaml\ninputs: {{path: a, epochs: 1}}\nstages: {{teachers: {stage}}}"
    assert list(load_stages(text=text)) == ["teacher", "scores", "teachers"]


def chain_anchors(template, count):
    links = (
        f"a{index + 1}: &a{index + 1} " + template.replace("@", f"*a{index}")
        for index in range(count)
    )
    return "{" + ", ".join(["a0: &a0 {a: b}", *links]) + "}"


OVERSIZED_YAML = {
    "lists": ("[" * 2000 + "]" * 2000, "nested at most 50"),
    "mappings": ("{a: " * 2000 + "1" + "}" * 2000, "nested at most 50"),
    "aliases in a chain": (chain_anchors("[@]", 100), "nested at most 50"),
    "cyclic alias": ("&a [*a, *a]", "nested at most 50"),
    "doubling aliases": (chain_anchors("[@, @]", 40), "aliases expanded"),
    "doubling merges": (chain_anchors("{<<: [@, @, @, @]}", 20), "aliases expanded"),
    "repeated text": (f"[&a {'x' * 10_000}{', *a' * 200}]", "aliases expanded"),
}


@pytest.mark.parametrize("name", OVERSIZED_YAML)
def test_oversized_yaml_is_rejected_quickly_in_files_overrides_and_flags(
    load_text, load_stages, name
):
    value, message = OVERSIZED_YAML[name]
    for subject, load in [
        ("config.yaml", lambda: load_text(text=f"{CONFIG}optimizer: {{options: {{x: {value}}}}}")),
        ("optimizer.options.x", lambda: load_text(f"optimizer.options.x={value}")),
        ("grid.x", lambda: load_stages(f"grid.x={value}")),
        ("--template-args", lambda: parse_flags(f"--template-args={value}")),
    ]:
        start = time.process_time()
        with pytest.raises(UserError, match=f"{subject}: .*{message}"):
            load()
        assert time.process_time() - start < 5


def test_a_deep_key_or_chain_of_bases_is_rejected(load_text, tmp_path):
    with pytest.raises(UserError, match="nested at most 50"):
        load_text("optimizer.options" + ".a" * 2000 + "=1")
    for index in range(60):
        (tmp_path / f"{index}.yaml").write_text(f"base: {index + 1}.yaml")
    with pytest.raises(UserError, match=r"config\.yaml inherits from over 50 files"):
        load_text(text="base: 0.yaml")


def test_nesting_within_the_limit_survives_a_dump(load_text):
    value = "[" * 47 + "1" + "]" * 47
    config = load_text(text=dump_config(load_text(f"optimizer.options.x={value}")))
    assert config.optimizer.options == {"x": json.loads(value)}
