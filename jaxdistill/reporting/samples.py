"""Reads a run's sample completions and token weights, shortened to the report's token budget."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.utils.arithmetic import ceil_div
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_lines

SHADES = 6  # on each side of zero
_SCALE_PERCENTILE = 95  # of the absolute weights; larger weights all get the darkest shade
_TOKENS_PER_REPORT = 40_000  # at about 40 bytes of HTML each
_MIN_TOKENS_PER_SAMPLE = 150  # below this, the report shows fewer samples instead
_CHARACTERS_PER_TOKEN = 4

Line = dict[str, Any]


class Span(NamedTuple):
    text: str
    weight: float | None = None  # None except for loss tokens
    shade: int = 0
    omitted: str = ""  # the amount of text omitted after this span, such as "800 tokens"


class SampleView(NamedTuple):
    labels: list[str]
    prompt: list[Span]
    completion: list[Span]


class StepSamples(NamedTuple):
    number: int
    samples: list[SampleView]
    saved_count: int  # the number of samples in the file


class Samples(NamedTuple):
    token_weights: list[StepSamples]
    scale: float  # the weight that has the darkest shade
    completions: list[StepSamples]


def read_samples(directory: RunDirectory, report_run_count: int) -> Samples:
    """Return the samples of the first and last steps, with one colour scale for both."""
    token_budget = _TOKENS_PER_REPORT // report_run_count
    weighted, completions = map(_read_first_and_last, (directory.token_weights, directory.samples))
    try:
        weights = [w for lines in weighted.values() for line in lines for w in line["weights"]]
        magnitudes = [abs(weight) for weight in weights if weight and math.isfinite(weight)]
        scale = float(np.percentile(magnitudes, _SCALE_PERCENTILE)) if magnitudes else 1.0
        return Samples(
            _select_samples(weighted, token_budget, lambda x, n: _view_weights(x, n, scale)),
            scale,
            _select_samples(completions, token_budget, _view_completion),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{directory.path}: its samples or token weights are corrupt") from error


def _read_first_and_last(directory: Path) -> dict[int, list[Line]]:
    files = {int(file.stem): file for file in directory.glob("*.jsonl") if file.stem.isdecimal()}
    return {step: read_lines(files[step]) for step in (min(files), max(files))} if files else {}


def _select_samples(
    steps: dict[int, list[Line]], token_budget: int, build_view: Callable[..., SampleView]
) -> list[StepSamples]:
    """Split `token_budget` between the steps, and call `build_view(line, sample_budget)`."""
    step_budget, selected = max(token_budget // max(len(steps), 1), _MIN_TOKENS_PER_SAMPLE), []
    for step, lines in steps.items():
        if lines:  # a stride covers all domains, because the lines are grouped by domain
            shown = lines[:: ceil_div(len(lines) * _MIN_TOKENS_PER_SAMPLE, step_budget)]
            views = [build_view(line, step_budget // len(shown)) for line in shown]
            selected.append(StepSamples(step, views, len(lines)))
    return selected


def _view_weights(line: Line, token_budget: int, scale: float) -> SampleView:
    tokens = list(zip(line["tokens"], line["weights"], strict=True))
    prompt = [text for text, _ in itertools.takewhile(lambda token: token[1] is None, tokens)]
    spans = [Span(text, w, _compute_shade(w, scale)) for text, w in tokens[len(prompt) :]]
    if (excess := len(spans) - token_budget) > 0:
        start = token_budget // 2
        spans[start : start + excess] = [Span("", omitted=f"{excess:,} tokens")]
    return SampleView(_list_labels(line), _shorten_text("".join(prompt), token_budget), spans)


def _view_completion(line: Line, token_budget: int) -> SampleView:
    prompt, completion = (_shorten_text(line[key], token_budget) for key in ("prompt", "reply"))
    return SampleView(_list_labels(line), prompt, completion)


def _compute_shade(weight: float | None, scale: float) -> int:
    if weight is None or math.isnan(weight):
        return 0
    return round(SHADES * max(-1, min(weight / scale, 1)))


def _shorten_text(text: str, token_budget: int) -> list[Span]:
    half = token_budget * _CHARACTERS_PER_TOKEN // 2
    if (excess := len(text) - 2 * half) <= 0:
        return [Span(text)]
    return [Span(text[:half], omitted=f"{excess:,} characters"), Span(text[-half:])]


def _list_labels(line: Line) -> list[str]:
    reward = None if line.get("reward") is None else f"reward {line['reward']:.3g}"
    return list(filter(None, [line.get("domain"), reward, line.get("is_cut") and "truncated"]))
