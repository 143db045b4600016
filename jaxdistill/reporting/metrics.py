"""Metric titles and example counts, shared by the terminal output and the report."""

from collections.abc import Collection, Iterable

METRIC_TITLES = {  # by metric name, without its `eval/` prefix
    "cut": "truncated, %",
    "grad_norm": "gradient norm",
    "hpd/doubled": "HPD: fraction of loss tokens doubled",
    "hpd/draw_lowered": "HPD: fraction of sampled tokens lowered",
    "hpd/lowered": "HPD: fraction of loss tokens lowered",
    "hpd/raised": "HPD: fraction of loss tokens raised",
    "kl": "KL to teacher",
    "nll": "NLL",
    "pair/accuracy": "preference accuracy",
    "reply_length": "completion length",
    "reply_tokens": "tokens per completion",
    "reverse_kl": "reverse KL",
    "timeouts": "verifier timeouts",
    "tokens_per_second": "tokens per second",
    "turn1": "first turn",
    "turn2": "second turn",
    "unparsed": "unparsed verdicts",
}


def get_metric_titles(metrics: Collection[str], patterns: Iterable[str]) -> dict[str, str]:
    """Return the titles of the `metrics` that match `patterns`, in the order of `patterns`.

    A pattern is a metric name. With a trailing slash, it also matches each domain or benchmark.
    """
    titles = {}
    for pattern in patterns:
        name = pattern.removeprefix("eval/").removesuffix("/")
        title = METRIC_TITLES.get(name, name)
        for metric in sorted(metrics):
            if metric == pattern.removesuffix("/"):
                titles[metric] = title
            elif pattern.endswith("/") and metric.startswith(pattern):
                titles[metric] = f"{title} ({metric.removeprefix(pattern)})"
    return titles


def get_count_key(metric: str) -> str:
    """Map `eval/kl/math` to `eval/examples/math`, `eval/score` to `eval/problems`, and so on."""
    kind, slash, group = metric.removeprefix("eval/").removeprefix("pair/").partition("/")
    if kind == "reward" and not group:
        return "eval/rewarded_examples"
    return f"eval/{'problems' if kind == 'score' else 'examples'}{slash}{group}"


def format_counts(counts: Iterable[float]) -> str:
    """Return a suffix such as " (n = 6)", which is empty for a run that logged no counts."""
    text = " or ".join(f"{count:,.0f}" for count in sorted(set(counts)))
    return f" (n = {text})" if text else ""
