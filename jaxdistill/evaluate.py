"""Evaluate a model on benchmarks. Repeat the command to resume an interrupted evaluation."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdistill.cli.command import run_command
from jaxdistill.cli.flags import ConfigFlags
from jaxdistill.config.benchmarks import BUILT_IN_BENCHMARKS
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.overrides import parse_value
from jaxdistill.utils.errors import UserError, use_key_formatter


def main(argv: Sequence[str] | None = None) -> None:
    epilog = f"built-in benchmarks: {', '.join(BUILT_IN_BENCHMARKS)}"
    parser = argparse.ArgumentParser(prog="jaxdistill evaluate", description=__doc__, epilog=epilog)
    flags = ConfigFlags(parser, EvaluationConfig, model={}, benchmarks={"nargs": "+"})
    arguments = vars(parser.parse_args(argv))
    with run_command(), use_key_formatter(flags.format_key):
        benchmarks = _parse_benchmarks(arguments.pop("benchmarks"))
        config = flags.build_config(arguments, benchmarks=benchmarks)
        from jaxdistill.evaluation import evaluate

        evaluate(config)


def _parse_benchmarks(arguments: Sequence[str]) -> dict[str, Any]:
    benchmarks: dict[str, Any] = {}
    for parsed in map(_parse_benchmark, arguments):
        if duplicates := benchmarks.keys() & parsed.keys():
            raise UserError(f"two benchmarks are called {min(duplicates)}; rename with NAME=FILE")
        benchmarks |= parsed
    return benchmarks


def _parse_benchmark(text: str) -> dict[str, Any]:
    if text.startswith("{") and isinstance(mapping := parse_value(Any, text), dict):
        return mapping
    if match := re.fullmatch(r"([\w+-]+)=(.+)", text):
        return {match[1]: {"data": match[2]}}
    if re.search("[./]", text):
        return {re.sub(r"[^\w-]", "_", Path(text).name.partition(".")[0]): {"data": text}}
    return {text: {}}


if __name__ == "__main__":
    main()
