"""An export defaults to the template variables and system prompt that it was trained with."""

import datetime
import json

import pytest
from transformers import AutoTokenizer

from jaxdistill import api
from jaxdistill.models.template_defaults import (
    add_default_system_prompt,
    add_default_variables,
    split_default_system_prompt,
)
from tests import builders

TEMPLATE = builders.CHATML + (
    "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)
QUESTION = [{"role": "user", "content": "up"}]
TEXT = 'it\'s "\\boxed{}" {{ x }} %}\r\n蒸馏 \U0001f600\x00'


def render_prompt(tokenizer, messages=QUESTION, **variables):
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **variables
    )


@pytest.fixture(scope="module")
def export_directory(fixture_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    base = builders.write_model(directory / "base", builders.make_tokenizer(TEMPLATE))
    settings = [f"student.model={base}", "teacher=null", "objective.name=sft", "train.steps=1"]
    settings += ["data.eval=null", "data.system_prompt=cat"]
    settings += ["data.template_args.enable_thinking=false"]
    return api.train(builders.configure(fixture_directory, directory / "run", *settings)).model_dir


def test_transformers_renders_the_trained_prompt_unless_overridden(export_directory):
    turns = "<|im_start|>user\nup<|im_end|>\n<|im_start|>assistant\n"
    for directory in export_directory, api.export(export_directory.parent):
        tokenizer = AutoTokenizer.from_pretrained(directory)
        assert (
            render_prompt(tokenizer) == f"<|im_start|>system\ncat<|im_end|>\n{turns}<think></think>"
        )
        messages = [{"role": "system", "content": "dog"}, *QUESTION]
        prompt = render_prompt(tokenizer, messages, enable_thinking=True)
        assert prompt == f"<|im_start|>system\ndog<|im_end|>\n{turns}"


def test_generate_uses_the_trained_prompt(export_directory, tmp_path):
    def generate(name, **settings):
        output = tmp_path / f"{name}.jsonl"
        shared = {"model": str(export_directory), "prompt": "up", "max_new_tokens": 8}
        api.generate(api.GenerationConfig(output=str(output), **shared, **settings))
        return builders.read_jsonl(output)

    (tmp_path / "base.jinja").write_text(TEMPLATE)
    explicit = {"chat_template": str(tmp_path / "base.jinja"), "system_prompt": "cat"}
    expected = generate("explicit", **explicit, template_args={"enable_thinking": False})
    assert generate("default") == expected != generate("thinking", **explicit)


@pytest.mark.parametrize(("configured", "expected"), [(None, ["cat"]), ("dog", ["dog"]), ("", [])])
def test_evaluate_uses_the_trained_system_prompt_unless_overridden(
    export_directory, evaluate, script, configured, expected
):
    conversations = script(lambda *_: "1")
    settings = {} if configured is None else {"system_prompt": configured}
    evaluate([{"prompt": "up", "answer": "1"}], model=str(export_directory), **settings)
    assert [turn.content for turn in conversations[0]] == [*expected, "up"]


def test_later_run_inherits_variables_but_not_the_system_prompt(export_directory, configure):
    job = builders.make_job(configure(f"student.model={export_directory}"))
    prompt = job.models.chat.tokenizer.decode(job.datasets.splits.train[0][0].example[0][0])
    assert prompt.startswith("<|im_start|>user")
    assert "<think></think>" in prompt


@pytest.mark.parametrize(
    "value", [False, None, -3, 1e-7, TEXT, [1, {"a": [None, True]}], datetime.date(2020, 2, 3)]
)
@pytest.mark.parametrize("name", ["style", "documents", "eos_token"])
def test_default_renders_like_an_explicit_variable(name, value):
    template = f"  {{% macro show() %}}{{{{ {name} }}}}{{% endmacro %}}\n\n [{{{{ show() }}}}]"
    previous = add_default_variables(template, {name: "previous"}, ["eos_token"])
    exported = add_default_variables(previous, {name: value}, ["eos_token"])
    assert render_prompt(builders.make_tokenizer(exported)) == f"\n [{value}]"


def test_default_system_prompt_may_contain_any_text():
    template = add_default_system_prompt("{{ messages | tojson }}", TEXT)
    rendered = render_prompt(builders.make_tokenizer(template))
    assert json.loads(rendered) == [{"role": "system", "content": TEXT}, *QUESTION]
    assert split_default_system_prompt(template) == ("{{ messages | tojson }}", TEXT)
