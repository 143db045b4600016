"""The config reference and `--help` describe every setting, and the docs' examples run."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from docs import make_config
from jaxdistill import api
from jaxdistill.__main__ import COMMANDS
from jaxdistill.config.keys import get_description, list_key_groups
from jaxdistill.recipes.stage_runs import CompletionRecord
from jaxdistill.utils.files import read_lines, write_text

DOCS = Path("docs").absolute()


def test_the_config_reference_is_current():
    page = make_config.render_page()
    assert "| `train.batch_size` | integer > 0, ≤ 1,000,000 | `16` | Global batch size" in page
    assert (DOCS / "config.md").read_text(encoding="utf-8") == page, "run `make docs`"


def assert_distinct_sentences(descriptions):
    assert [text for text in descriptions if not re.fullmatch(r"\S+ .+[.]", text)] == []
    assert [text for text in descriptions if descriptions.count(text) > 1] == []


def read_help(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        COMMANDS[command](["--help"])
    return capsys.readouterr().out


def remove_whitespace(text):
    return "".join(text.split())


def test_every_config_key_and_section_has_a_distinct_description_in_the_help(capsys):
    descriptions = []
    for _, group_description, fields in list_key_groups():
        descriptions += [group_description, *map(get_description, fields.values())]
    assert_distinct_sentences(descriptions)
    help_text = remove_whitespace(read_help("train", capsys))
    assert [text for text in descriptions if remove_whitespace(text) not in help_text] == []


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"train"}))
def test_every_flag_has_a_distinct_description_in_the_help_and_the_reference(command, capsys):
    section = make_config.render_page().split(f"\n## {command}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\S+)` .*(?<!\\)\| (.*) \|$", section, re.MULTILINE)
    descriptions = {name: text.replace("\\", "") for name, text in rows}
    assert_distinct_sentences(list(descriptions.values()))
    help_text = read_help(command, capsys)
    flags = set(re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE))
    assert flags == {name for name in descriptions if name.startswith("--")}
    for description in descriptions.values():
        assert remove_whitespace(description) in remove_whitespace(help_text)


def test_a_key_of_an_optional_section_is_required_only_if_the_section_is_set(capsys):
    help_text, page = read_help("train", capsys), make_config.render_page()
    assert "student.model = (required) " in help_text
    for key in "lora.rank", "teacher.model", "reward.name":
        condition = f"required if {key.partition('.')[0]} is set"
        assert f"{key} = ({condition})  " in help_text
        assert re.search(rf"^\| `{key}` \|.*\| {condition} \|", page, re.MULTILINE)


def test_the_example_learns_from_a_custom_objective_and_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(DOCS / "own_objective.py"), run_name="__main__")
    first, last = example["first"], example["last"]
    assert last["eval/reward"] > first["eval/reward"] + 0.05
    assert last["eval/kl"] < first["eval/kl"]
    assert any("gap" in line for line in read_lines(tmp_path / "runs/own/metrics.jsonl"))


def test_the_python_page_documents_every_public_name():
    page = (DOCS / "python.md").read_text(encoding="utf-8")
    assert [name for name in api.__all__ if not re.search(rf"[`(]{name}\b", page)] == []


def test_the_trials_that_the_paper_page_copies_are_finished_at_their_destination(
    tmp_path, monkeypatch
):
    [commands] = re.findall(r"```sh\n(cd runs/paper .*?)```", (DOCS / "paper.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    for trial in api.load_recipe("paper/table2").trials:
        fields = {"config": trial.dump_portable_config(), "sources": trial.read_source_times()}
        record = CompletionRecord(time=trial.name, selection_score=None, devices=1, **fields)
        write_text(trial.record_file, record.model_dump_json())
    subprocess.run(["bash", "-ec", commands], check=True)
    for name in "table5", "figure1":
        copied = set(Path("runs/paper", name).rglob("finished.json"))
        trials = api.load_recipe(f"paper/{name}").trials
        assert copied == {trial.record_file for trial in trials if trial.is_finished()} != set()
