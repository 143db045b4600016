"""Renders charts with matplotlib."""

import base64
import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxdistill.reporting.curves import Chart

# The colour-blind-safe palette of Okabe and Ito, with grey in place of yellow.
_COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"
_DASHES = (), (4, 1.5), (1, 1), (4, 1, 1, 1)
_WIDTH, _HEIGHT = 3.8, 2.4  # inches
_MAX_MARKERS = 25
_RC_PARAMS = {
    "axes.formatter.limits": (-3, 5),  # longer numbers would not fit the margin
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 3,
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxdistill",  # makes the output deterministic
    "text.parse_math": False,
}


class LineStyle(NamedTuple):
    dashes: tuple[float, ...]
    color: str


_STYLES = list(itertools.starmap(LineStyle, itertools.product(_DASHES, _COLORS)))


def choose_line_styles(stages: Iterable[Iterable[str]]) -> Iterator[dict[str, LineStyle]]:
    """Yield each stage's styles by label. A label keeps its earlier style, unless that is taken."""
    assigned: dict[str, LineStyle] = {}
    for labels in map(list, stages):
        taken = {assigned[label]: label for label in labels if label in assigned}
        reused = {label: style for style, label in taken.items()}
        free = itertools.chain((x for x in _STYLES if x not in taken), itertools.cycle(_STYLES))
        styles = {label: reused.get(label) or next(free) for label in labels}
        assigned |= styles
        yield styles


def render_data_url(chart: Chart, styles: Mapping[str, LineStyle]) -> str:
    """Return an SVG without title or legend. As an image, it has its own ids and runs no script."""
    with _create_figure(column_count=1) as figure:
        # Fixed margins align the charts, and take half the time of a layout engine.
        _plot_chart(figure.add_axes((0.16, 0.18, 0.79, 0.73)), chart, styles)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def save_figure(charts: Sequence[Chart], styles: Mapping[str, LineStyle], file: Path) -> None:
    with _create_figure(column_count=len(charts)) as figure:
        figure.set_layout_engine("constrained")
        [axes_row] = figure.subplots(1, len(charts), squeeze=False)
        for axes, chart in zip(axes_row, charts, strict=True):
            _plot_chart(axes, chart, styles)
            axes.set_title(chart.title)
        lines = [Line2D([], [], **style._asdict()) for style in styles.values()]
        legend = figure.legend(lines, [""] * len(lines), loc="center left", bbox_to_anchor=(1, 0.5))
        for text, label in zip(legend.get_texts(), styles, strict=True):
            text.set_text(label)  # `legend` may hide a label that starts with _
        figure.savefig(file, dpi=150, bbox_inches="tight")


@contextlib.contextmanager
def _create_figure(column_count: int) -> Iterator[Figure]:
    with matplotlib.style.context(["default", _RC_PARAMS]):
        yield Figure(figsize=(_WIDTH * column_count, _HEIGHT))


def _plot_chart(axes: Axes, chart: Chart, styles: Mapping[str, LineStyle]) -> None:
    for label, (x, mean, low, high) in chart.curves.items():
        marker = "o" if np.isfinite(mean).sum() <= _MAX_MARKERS else ""
        axes.plot(x, mean, marker=marker, **styles[label]._asdict())
        if (low < high).any():
            axes.fill_between(x, low, high, color=styles[label].color, alpha=0.15, linewidth=0)
    axes.set_xlabel(chart.x_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.locator_params("y", nbins=5)
