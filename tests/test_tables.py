"""A recipe's tables, from synthetic scores."""

import csv
import json

import pytest
from markdown_it import MarkdownIt

from jaxdistill.recipes.reading import load_recipe
from jaxdistill.recipes.stage_runs import CompletionRecord
from jaxdistill.recipes.tables import write_tables
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import write_lines, write_text

RECIPE = """
output_dir: out
stages:
  runs:
    command: train
    student: {model: m}
    data: {train: d.jsonl}
    grid: {objective.name: [sft, hpd], seed: [0, 1, 2]}
  scores: {command: evaluate, model: !from runs, benchmarks: [gsm8k, amc]}
tables:
  Main:
    columns: {GSM8K: gsm8k, Mean: [gsm8k, amc], Cut: amc/cut, Arena: arena}
    against: S|F<T
    rows:
      S|F<T: {cells: scores/objective.name=sft}
      HPD: {cells: scores/objective.name=hpd, published: [30.24, null, null, 21.8]}
      Absent: {cells: scores/objective.name=kd}
"""
PROBLEM_COUNTS = {"gsm8k": 1319, "amc": 40}
GSM8K = {"sft": [10, 12, 14], "hpd": [20, 22, 24]}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return lambda *overrides: load_recipe(
        tmp_path / "recipe.yaml", [f"output_dir={tmp_path}", *overrides]
    )


def write_results(recipe):
    for trial in recipe.trials[:6]:
        record = CompletionRecord(time="", config={}, sources={}, selection_score=None, devices=4)
        write_text(trial.record_file, record.model_dump_json())
        steps = [
            {"step": n, "step_seconds": 3 + c, "compile_seconds": c} for n, c in ((5, 9), (10, 0))
        ]
        write_lines(trial.directory / "metrics.jsonl", steps)
    for trial in recipe.trials[6:]:
        gsm8k = GSM8K[trial.point["objective.name"]][int(trial.point["seed"])]
        metrics = {"gsm8k": {"score": gsm8k}, "amc": {"score": 30, "cut": 0.5}}
        benchmarks = {
            name: {
                "problems": PROBLEM_COUNTS[name],
                "samples": 1,
                "metrics": {k: {"value": x[k]} for k in x},
            }
            for name, x in metrics.items()
        }
        write_lines(trial.directory / "scores.json", [{"model": "m", "benchmarks": benchmarks}])


def read_csv_lines(recipe):
    with (recipe.directory / "table.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_table_has_means_intervals_p_values_costs_and_external_scores(load, tmp_path):
    write_results(recipe := load())
    (recipe.trials[-1].directory / "outside.json").write_text('{"arena": 19}')

    # t(2) = 4.303, standard error = 2 / sqrt(3). Welch's t = 6.124, with 4 degrees of freedom.
    assert write_tables(recipe).splitlines()[2:7] == [
        "|  | Seeds | GSM8K (n = 1,319) | Mean (n = 1,359) | Cut (n = 40) | Arena "
        "| Device minutes |",
        "|---|---:|---:|---:|---:|---:|---:|",
        "| S&#124;F&lt;T | 3 | 12.00 ± 4.97 | 21.00 ± 2.48 | 0.500 ± 0.000 | n/a | 2.00 |",
        "| HPD | 3 | 22.00 ± 4.97†† (authors: 30.24) | 26.00 ± 2.48†† | 0.500 ± 0.000 "
        "| 19.00 (authors: 21.80) | 2.00 |",
        "| Absent | 0 | n/a | n/a | n/a | n/a | n/a |",
    ]
    lines = {(line["row"], line["column"]): line for line in read_csv_lines(recipe)}
    assert (lines["HPD", "Cut"]["problems"], lines["HPD", "Arena"]["problems"]) == ("40", "")
    assert float(lines["HPD", "GSM8K"]["p_value"]) == pytest.approx(0.0036, abs=1e-4)
    assert (lines["HPD", "Arena"]["seeds"], lines["HPD", "Arena"]["authors_figure"]) == (
        "1",
        "21.8",
    )


def test_counts_that_differ_within_a_column_are_shown_with_each_value(load):
    write_results(recipe := load())
    for trial in recipe.trials[-3:]:
        scores = trial.directory / "scores.json"
        scores.write_text(scores.read_text().replace("1319", "100"))
    header, _, sft, hpd = (
        line.split(" | ")[2:3] for line in write_tables(recipe).splitlines()[2:6]
    )
    assert (header, sft) == (["GSM8K"], ["12.00 ± 4.97 (n = 1,319)"])
    assert hpd[0].endswith("(n = 100)")


@pytest.mark.parametrize(
    ("label", "csv_prefix"),
    [
        *((label, "'") for label in ["=1+1", "+OPD", "-1+1", "@SUM(A1)", "\t=1+1"]),
        *((label, "") for label in ["*a* _b_ `c` ~~d~~ e_f", "[a](b) <b>&amp; \\|", "a\n# b #"]),
    ],
)
def test_labels_are_escaped_in_csv_and_markdown(load, label, csv_prefix):
    rows = {label: {"cells": "scores/objective.name=sft"}, "B": {"cells": "scores/seed=9"}}
    rows["C"] = {"cells": "scores/objective.name=hpd", "published": [-1]}
    tables = {"Main": None, label: {"columns": {label: "gsm8k"}, "against": label, "rows": rows}}
    write_results(recipe := load(f"tables={json.dumps(tables)}"))
    markdown = write_tables(recipe)
    lines = read_csv_lines(recipe)
    assert [lines[0][name] for name in ("table", "row", "column")] == [csv_prefix + label] * 3
    assert lines[-2]["authors_figure"] == "-1.0"
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    spans = [span for token in tokens for span in token.children or []]
    assert {span.type for span in spans} == {"text"}
    # The title, the column, the row, and the note that names the baseline.
    assert sum(" ".join(label.split()) in span.content for span in spans) == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("against=KD", "table Main: against: KD is not one of"),
        ("rows.HPD.published=[1]", "published: expected 4 values .* got 1"),
        ("rows.HPD.cells=scores", "rows.HPD: expected trials that differ only in their seed"),
        ("rows.HPD.cells=scroes", "scroes is not one of the stages"),
        ("rows.HPD.cells=runs", "runs has no scores"),
    ],
)
def test_invalid_table_is_rejected_before_any_trial_runs(load, override, message):
    with pytest.raises(UserError, match=message):
        load(f"tables.Main.{override}")


@pytest.mark.parametrize("name", ["small/reproduction", "small/smollm2"])
def test_small_recipes_have_trials_for_every_row_and_train_on_no_test_data(name):
    recipe = load_recipe(name)
    assert all(trials for table in recipe.tables for trials in table.trials.values())
    trained = [trial.build_config() for trial in recipe.trials if trial.command == "train"]
    assert not any("test" in repr((config.data, config.validation)) for config in trained)
