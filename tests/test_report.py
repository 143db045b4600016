"""The report, from synthetic run directories."""

import base64
import hashlib
import html.parser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from jaxdistill.config import Config
from jaxdistill.report import main
from jaxdistill.reporting import write_figure, write_report
from jaxdistill.reporting.curves import build_charts
from jaxdistill.reporting.plotting import choose_line_styles
from jaxdistill.reporting.reading import read_stages
from jaxdistill.storage import results
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.run_directory import RunRecord
from jaxdistill.utils import files
from jaxdistill.utils.errors import UserError

MARKUP = '_<script>alert(1)<script> "><b> {{ 7*7 }} $x$ $\\oops$ &amp;'
CLOSING = f"</svg></style></script>{MARKUP}"  # a directory name cannot contain a slash


def make_run(directory, lines=(), objective="sft", **settings):
    config = Config(
        output_dir=str(directory),
        student={"model": "small"},
        teacher={"model": "large"},
        objective={"name": objective},
        data={"train": "rows.jsonl"},
        **settings,
    )
    record = RunRecord(config=config, resolved_inputs=ResolvedInputs(), fingerprints={})
    files.write_text(directory / "run.json", record.model_dump_json())
    if lines:
        files.write_lines(directory / "metrics.jsonl", lines)
    return directory


def make_evaluation(directory, benchmark="gsm8k", **by_position):
    metrics = {"score": {"value": 41.5, "low": 38.25, "high": 44.0}, "cut": {"value": 2}}
    scores = {"problems": 1319, "samples": 1, "metrics": metrics, "by_position": by_position}
    text = results.Scores(model="small", benchmarks={benchmark: scores}).model_dump_json()
    files.write_text(directory / results.SCORES_FILE, text)
    return directory


def save_weights(run, step, weights, text="a", domain=None, lines=1):
    line = {"domain": domain, "tokens": [text] * len(weights), "weights": weights}
    files.write_lines(run / f"token_weights/{step}.jsonl", [line] * lines)


def save_tables(directory, *tables):
    files.write_text(directory / results.TABLES_FILE, results.TABLES.dump_json([*tables]).decode())


def make_loss_lines(*values):
    return [{"step": step, "loss": value} for step, value in enumerate(values, 1)]


class Page(html.parser.HTMLParser):
    """A report as a tree of elements."""

    def __init__(self, *directories):
        super().__init__()
        file = directories[0].parent / "page.html"
        write_report(directories, file)
        self.source, self._builder = file.read_text(), ElementTree.TreeBuilder()
        self.feed(self.source)
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, text):
        self._builder.data(text)

    def get_texts(self, path):
        return ["".join(node.itertext()).strip() for node in self.root.iterfind(f".//{path}")]

    def get_rows(self, table=0):
        header, *rows = self.root.findall(".//table")[table].iter("tr")
        return [{th.text: td.text for th, td in zip(header, row, strict=True)} for row in rows]

    def get_tokens(self):
        return [(i.get("title"), i.get("class")) for i in self.root.iterfind(".//i[@title]")]


def read_curves(directory, metric):
    [stage] = read_stages([directory]).values()
    return build_charts(stage)[metric].curves


def test_a_run_has_its_table_and_a_chart_for_each_metric(tmp_path):
    lines = [
        {"step": 0, "eval/kl": 1.5, "eval/kl/math": 2.0},
        {"step": 5, "loss": None, "step_seconds": 13, "compile_seconds": 10},
        {"step": 10, "loss": 0.5, "step_seconds": 3, "compile_seconds": 0},
        {"step": 10, "eval/kl": 0.25, "eval/kl/math": None},
        {"step": 10, "eval/score/gsm8k": 40.0},
    ]
    settings = dict(matplotlib.rcParams.copy())
    page = Page(make_run(tmp_path / "run", lines, "hpd"))
    charted = {
        "Score, % (gsm8k)": "40.0",
        "Validation KL to teacher": "1.50 → 0.250",
        "Validation KL to teacher (math)": "2.00 → NaN",
    }
    labels = {"Run": "run", "Objective": "hpd", "Steps": "10 (unfinished)"}
    assert page.get_rows() == [labels | {"Training time": "0:00:40"} | charted]
    assert page.get_texts("figcaption") == [*charted, "Loss"]
    assert dict(matplotlib.rcParams.copy()) == settings


def test_run_without_metrics_has_a_report(tmp_path):
    page = Page(make_run(tmp_path / "run"))
    assert page.get_rows()[0]["Steps"] == "0 (unfinished)"
    assert not page.get_texts("figure")


def test_runs_share_their_charts_and_show_how_they_differ(tmp_path):
    sft = make_run(tmp_path / "a/run", make_loss_lines(2, 1))
    hpd = make_run(tmp_path / "b/run", make_loss_lines(None, None), "hpd", seed=3)
    page = Page(sft, hpd)
    assert page.get_texts("li") == ["a/run", "b/run"]
    assert page.get_rows(1) == [
        {"Run": "a/run", "seed": "0", "objective.name": "sft"},
        {"Run": "b/run", "seed": "3", "objective.name": "hpd"},
    ]
    [image] = page.root.iter("img")
    svg = base64.b64decode(image.get("src").removeprefix("data:image/svg+xml;base64,")).decode()
    first, second = (line.get("stroke") for line in page.root.iter("path"))
    assert first != second and f"stroke: {first}" in svg


def test_seeds_are_one_curve_with_a_band(tmp_path):
    for seed, values in enumerate([(1, 2, None, 5), (3, 6, None)]):
        make_run(tmp_path / f"method=hpd/seed={seed}", make_loss_lines(*values))
    [(label, curve)] = read_curves(tmp_path, "loss").items()
    assert label == "method=hpd"
    expected = [1, 2, 3, 4], [2, 4, np.nan, 5], [1, 2, np.nan, 5], [3, 6, np.nan, 5]
    np.testing.assert_array_equal(curve, expected)


def test_a_long_log_is_averaged_into_bins(tmp_path):
    run = make_run(
        tmp_path / "run", make_loss_lines(*(2 * step + (-1) ** step for step in range(1, 5001)))
    )
    curve = read_curves(run, "loss")["run"]
    assert len(curve.x) == 250
    np.testing.assert_allclose(curve.mean, 2 * curve.x)


def test_evaluation_has_intervals_and_entropy_at_positions_with_enough_completions(tmp_path):
    directory = make_evaluation(tmp_path / "e", entropy=[3, 2, 1, 9], replies=[100, 60, 10, 9])
    [row] = Page(directory).get_rows()
    assert (row["score"], row["cut"]) == ("41.5 [38.2, 44.0]", "2.00")
    assert list(read_curves(directory, "by_position/entropy/gsm8k")["e"].mean) == [3, 2, 1]


def test_a_recipe_shows_its_tables_and_then_each_stage(tmp_path):
    recipe = tmp_path / "recipe"
    for name in "method=hpd/seed=0", "method=hpd/seed=1", "method=sft/seed=0":
        run = make_run(recipe / "distil" / name, make_loss_lines(1))
        for step in 1, 9, 10:
            save_weights(run, step, [1])
    make_run(recipe / "teacher")
    make_run(recipe / "teacher/checkpoints/1")
    save_tables(recipe, results.Table("Table 2", ["Method"], [["hpd"]], ["Ours."]))
    page = Page(recipe)
    assert page.get_texts("h2") == ["Table 2", "distil", "teacher"]
    assert page.get_rows() == [{"Method": "hpd"}]
    assert page.get_texts("li") == ["method=hpd 2 seeds", "method=sft"]
    assert page.get_texts("summary") == ["method=hpd/seed=0", "method=sft/seed=0"]
    assert page.get_texts("h5") == ["Step 1", "Step 10"] * 2


def test_series_keeps_its_line_style_and_styles_are_distinct_within_a_stage():
    first, _, third = choose_line_styles(
        [["sft", "hpd"], ["kd"], ["hpd", "kd", "sft", *"abcdefghij"]]
    )
    assert third["hpd"] == first["hpd"]
    assert len(set(third.values())) == len(third)


def test_outlier_does_not_change_the_shades_of_other_weights(tmp_path):
    run = make_run(tmp_path / "run")
    save_weights(run, 1, [None, -900, -0.5, 0, None, float("nan"), *[1] * 40])
    expected = [("-900", "w-6"), ("-0.5", "w-3"), ("0", "w0"), ("nan", "w0"), *[("1", "w6")] * 40]
    assert Page(run).get_tokens() == expected


def test_long_samples_are_shortened_and_marked(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdistill.reporting.samples._TOKENS_PER_REPORT", 400)
    run = make_run(tmp_path / "run")
    save_weights(run, 1, [None] * 1000 + list(range(1000)), lines=4)
    page = Page(run)
    assert page.get_texts("h5") == ["Step 1 (2 of 4 samples)"]
    assert page.get_texts("small") == ["200 characters omitted", "800 tokens omitted"] * 2
    assert [int(weight) for weight, _ in page.get_tokens()] == [*range(100), *range(900, 1000)] * 2


def test_text_is_escaped_and_the_page_loads_no_external_resources(tmp_path):
    lines = [{"step": 0, f"eval/kl/{CLOSING}": 1.0}]
    run = make_run(tmp_path / MARKUP / MARKUP / f"{MARKUP}1", lines)
    save_weights(run, 1, [None, 0.5], CLOSING, domain=CLOSING)
    sample = {"domain": CLOSING, "prompt": CLOSING, "reply": CLOSING, "is_cut": True, "reward": 0}
    files.write_lines(run / "samples/0.jsonl", [sample])
    make_evaluation(run.with_name(f"{MARKUP}2"), CLOSING, entropy=[1.0])
    save_tables(tmp_path / MARKUP, results.Table(CLOSING, [CLOSING], [[CLOSING]], [CLOSING]))

    page = Page(tmp_path / MARKUP)
    assert page.get_texts("h1") + page.get_texts("h2") == [MARKUP, CLOSING, MARKUP]
    assert page.get_rows() == [{CLOSING: CLOSING}]
    assert page.get_texts("li") == [f"{MARKUP}1", f"{MARKUP}2"]
    assert [title.endswith(f"({CLOSING})") for title in page.get_texts("figcaption")] == [True] * 2
    labels = f"{CLOSING} · reward 0 · truncated"
    assert page.get_texts("article/p") == [CLOSING] * 3 + [labels] + [CLOSING] * 2
    assert "<script" not in page.source
    assert all(node.get("src").startswith("data:") for node in page.root.iterfind(".//*[@src]"))
    style = hashlib.sha256(page.root.find(".//style").text.encode()).digest()
    policy = page.root.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith("default-src 'none'") and base64.b64encode(style).decode() in policy

    write_figure([run], [f"eval/kl/{CLOSING}"], tmp_path / "figure.svg")
    figure_texts = list(ElementTree.parse(tmp_path / "figure.svg").getroot().itertext())
    assert f"{MARKUP}1" in figure_texts and f"Validation KL to teacher ({CLOSING})" in figure_texts


def test_default_output_is_in_the_only_directory_or_else_the_working_directory(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make_run(Path("a")), make_evaluation(Path("b"))
    for arguments in ["a"], ["a", "b"], ["b", "--output", "out/b.html"]:
        main(arguments)
    assert sorted(map(str, Path().rglob("*.html"))) == [
        "a/report.html",
        "out/b.html",
        "report.html",
    ]


def test_a_bucket_is_read_and_written(bucket):
    save_weights(make_run(bucket / "all/sft", make_loss_lines(1)), 1, [0.125])
    make_evaluation(bucket / "all/scored")
    main(["gs://b/all"])
    main([str(bucket / "all"), "--output", "local.html"])
    assert (bucket / "all/report.html").read_text() == Path("local.html").read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "", "results contains no run"),
        ("scores.json", "{}", "scores.json is damaged"),
        ("tables.json", "[1]", "tables.json is damaged"),
        ("run/metrics.jsonl", '{"loss": 1}\n', "metrics.jsonl: loss needs a step"),
        ("run/token_weights/1.jsonl", '{"tokens": [], "weights": [1]}\n', "run: its samples"),
    ],
)
def test_invalid_input_error_names_the_file(tmp_path, name, text, message):
    directory = tmp_path / "results"
    if name.startswith("run/"):
        make_run(directory / "run")
    files.write_text(directory / name, text)
    with pytest.raises(UserError, match=message):
        write_report([directory], tmp_path / "page.html")
    with pytest.raises(UserError, match="absent is not a directory"):
        write_report([tmp_path / "absent"], tmp_path / "page.html")
