"""Errors from `api.generate` and `api.evaluate` name their configs' keys, not training's."""

import re

import pytest

from jaxdistill import api
from jaxdistill.utils.errors import format_key, prefix_errors, use_key_formatter
from tests.builders import write_jsonl


@pytest.mark.parametrize("command", ["generate", "evaluate"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "/no/such/model"}, r"^model: /no/such/model does not exist"),
        ({"tokenizer": "/no/such/model"}, r"^tokenizer: "),
        ({"chat_template": "/no/such.jinja"}, r"^chat_template: cannot read"),
        ({"template_args": {"style": 1}}, r"never reads template_args\.style"),
        ({"tensor": 3}, r"^tensor.3 "),
        (
            {"model": "student"},
            r"chat_template: no model has .* set tokenizer to an instruct model$",
        ),
    ],
)
def test_an_error_names_the_field(
    fixture_directory, tmp_path, monkeypatch, command, settings, expected
):
    monkeypatch.chdir(fixture_directory)
    data = str(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "up", "answer": "1"}]))
    settings = {"model": "rollout_model", "output": str(tmp_path / "output.jsonl")} | settings
    configs = {
        "generate": api.GenerationConfig(prompts=data, **settings),
        "evaluate": api.EvaluationConfig(benchmarks={"mine": {"data": data}}, **settings),
    }
    with pytest.raises(api.UserError, match=expected) as caught:
        getattr(api, command)(configs[command])
    assert not re.search(r"\b(student|data|mesh)\.\w", str(caught.value))


def test_the_outermost_formatter_renames_keys_but_not_values_that_resemble_them():
    with (
        pytest.raises(api.UserError, match=r"^row 1: DATA\.SPLIT: no file data\.split$") as caught,
        use_key_formatter(str.upper),
        use_key_formatter(str.title),
        prefix_errors("row 1"),
    ):
        raise api.UserError("no file data.split", key="data.split")
    assert caught.value.key == format_key("data.split") == "data.split"
