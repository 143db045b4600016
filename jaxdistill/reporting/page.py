"""Renders the report from its tables, charts and samples. The template escapes all text."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from jaxdistill.reporting import plotting
from jaxdistill.reporting.curves import build_charts
from jaxdistill.reporting.reading import Stage, read_stages, shorten_names
from jaxdistill.reporting.samples import SHADES, read_samples
from jaxdistill.reporting.tables import build_runs_table, build_scores_table, build_settings_table
from jaxdistill.storage.results import TABLES_FILE, Table
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_json, resolve_path, write_atomically, write_text

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxdistill.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(places: Sequence[str | Path], page_file: str | Path) -> None:
    """Report on the runs and evaluations in or under the directories `places`."""
    directories, output = list(dict.fromkeys(map(resolve_path, places))), resolve_path(page_file)
    if output.is_dir():
        raise UserError(f"{output} is a directory; expected the path of an HTML file")
    stages = read_stages(directories)
    tables = [read_json(directory / TABLES_FILE, list[Table]) or [] for directory in directories]
    run_count = sum(bool(runs[0].config) for stage in stages.values() for runs in stage.values())
    line_styles = plotting.choose_line_styles(stages.values())
    style = _TEMPLATES.get_template("page.css").render(shades=SHADES)
    page = _TEMPLATES.get_template("page.html").render(
        title=", ".join(shorten_names(directories)),
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        shades=SHADES,
        tables=[table for recipe_tables in tables for table in recipe_tables],
        sections={
            name: _build_section(stage, next(line_styles), run_count, needs_tables=not all(tables))
            for name, stage in stages.items()
        },
    )
    write_text(output, page)


def write_figure(places: Sequence[str | Path], metrics: Sequence[str], output: str | Path) -> None:
    """Draw the report's charts of `metrics` in a row, to the SVG, PNG or PDF file `output`."""
    stages = read_stages(list(map(resolve_path, places)))
    if len(stages) != 1:
        raise UserError(f"expected one stage for a figure, got {len(stages)}; pass its directory")
    [stage] = stages.values()
    charts = build_charts(stage)
    if unknown := set(metrics) - charts.keys():
        raise UserError(f"{min(unknown)} has no chart; expected one of {', '.join(charts)}")
    styles = next(plotting.choose_line_styles([stage]))
    with write_atomically(resolve_path(output)) as temporary_path:
        plotting.save_figure([charts[name] for name in metrics], styles, temporary_path)


def _build_section(
    stage: Stage, styles: dict[str, plotting.LineStyle], report_run_count: int, needs_tables: bool
) -> dict[str, Any]:
    runs = [run for seed_runs in stage.values() for run in seed_runs]
    first_runs = [seed_runs[0] for seed_runs in stage.values() if seed_runs[0].config]
    samples = {run.name: read_samples(run.directory, report_run_count) for run in first_runs}
    charts = list(build_charts(stage).values())
    plotted = [label for label in stage if any(label in chart.curves for chart in charts)]
    return {
        "tables": [build_runs_table(runs), build_scores_table(runs)] if needs_tables else [],
        "settings": build_settings_table(runs),
        "legend": [(label, styles[label], len(stage[label])) for label in plotted],
        "charts": [(chart.title, plotting.render_data_url(chart, styles)) for chart in charts],
        "samples": {name: x for name, x in samples.items() if x.token_weights or x.completions},
    }
