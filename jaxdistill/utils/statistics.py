"""Means with 95% confidence intervals, over independent units such as problems or seeds."""

import math
from collections.abc import Sequence

import numpy as np
import pydantic
import scipy.special

_QUANTILE = 0.975


class Estimate(pydantic.BaseModel):
    """A value, and the bounds of its 95% confidence interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


def estimate_mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean with Student's t interval."""
    count, value = len(values), float(np.mean(values))
    if count == 1:
        return Estimate(value=value)
    radius = scipy.special.stdtrit(count - 1, _QUANTILE) * np.std(values, ddof=1) / count**0.5
    return Estimate(value=value, low=value - radius, high=value + radius)


def estimate_percentage(scores: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean in percent with Wilson's interval, which remains valid at 0% and 100%.

    The sample size is the number of Bernoulli trials that give the mean the same variance.
    """
    if min(scores) < 0 or max(scores) > 1:  # from a custom reward
        return estimate_mean(100 * np.array(scores))
    mean, variance = float(np.mean(scores)), float(np.var(scores))
    trial_count = len(scores) * (mean * (1 - mean) / variance if variance > 1e-12 else 1)
    shrinkage = scipy.special.ndtri(_QUANTILE) ** 2 / trial_count
    center = (mean + shrinkage / 2) / (1 + shrinkage)
    radius = math.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4) / (1 + shrinkage)
    low, high = max(center - radius, 0), min(center + radius, 1)
    return Estimate(value=100 * mean, low=100 * low, high=100 * high)


def compute_pass_at_k(k: int, correct_count: int, sample_count: int) -> float:
    """Return the unbiased estimate of pass@k (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(sample_count - correct_count, k) / math.comb(sample_count, k)


def estimate_pass_rates(scores_by_problem: Sequence[Sequence[float]]) -> dict[str, Estimate]:
    """Return avg@k as `score`, and pass@k for powers of two and the minimum sample count."""
    means = [float(np.mean(scores)) for scores in scores_by_problem]
    metrics = {"score": estimate_percentage(means)}
    counts = [(sum(score >= 1 for score in scores), len(scores)) for scores in scores_by_problem]
    max_k = min(map(len, scores_by_problem))
    for k in sorted({max_k, *(2**power for power in range(max_k.bit_length()))} - {1}):
        pass_rates = [compute_pass_at_k(k, *count) for count in counts]
        metrics[f"pass@{k}"] = estimate_percentage(pass_rates)
    return metrics
