"""Shared benchmark code. Each framework runs alone, in a separate process."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.constants import HF_HOME

from jaxdistill.config.common import Source
from jaxdistill.data.sources import open_source
from jaxdistill.storage.resolved_inputs import ResolvedInputs

Lines = list[dict[str, Any]]

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA_RANK = 16
_NO_MATCH = "(?!)"


def score_brevity(response: str, row: object) -> float:
    """A reward that takes no time to compute, and varies between responses."""
    return -len(response)


def print_versions(*packages: str) -> None:
    print(", ".join(f"{name} {version(name)}" for name in packages), flush=True)


def build_parser(description: str | None, data_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help=data_help)
    parser.add_argument("--student", default=STUDENT)
    parser.add_argument("--teacher", default=TEACHER)
    return parser


def run_main(run_benchmark: Callable[[Any, Path], None], parser: Any, *packages: str) -> None:
    options = parser.parse_args()
    print_versions(*packages)
    with tempfile.TemporaryDirectory() as work_dir:
        run_benchmark(options, Path(work_dir))


def read_first_rows(data: str, count: int) -> Lines:
    rows = (row for _, row in open_source(Source(path=data), "train", ResolvedInputs()).read())
    return list(itertools.islice(rows, count))


def write_rows(path: Path, rows: Iterable[Any]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def read_lines(path: Path) -> Lines:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class ProcessResult(NamedTuple):
    timed_lines: list[tuple[float, str]]  # each line of output, with the seconds since the start
    seconds: float
    peak_bytes: int  # resident

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.timed_lines)

    def find_line_time(self, prefix: str) -> float:
        return next(seconds for seconds, line in self.timed_lines if line.startswith(prefix))

    @property
    def lines(self) -> Lines:
        return [json.loads(line) for line in self.output.splitlines() if line.startswith("{")]


def run_jaxdistill(
    module: str, work_dir: Path, *arguments: object, until: str = _NO_MATCH
) -> ProcessResult:
    """Commands that share `scratch` share their caches, which start empty."""
    caches = {"JAX_COMPILATION_CACHE_DIR": work_dir / "compiled", "XDG_CACHE_HOME": work_dir}
    return run_module(module, arguments, caches | {"HF_HOME": HF_HOME}, until)


def write_config(work_dir: Path, settings: dict[str, Any]) -> Path:
    directory = Path(tempfile.mkdtemp(dir=work_dir))
    defaults = {"output_dir": str(directory), "optimizer": {"final_rate_ratio": 1}}
    return write_rows(directory.with_suffix(".yaml"), [defaults | settings])


def train_jaxdistill(work_dir: Path, settings: dict[str, Any]) -> Lines:
    """Return the metrics. The run is killed after its last step, as saving is not timed."""
    config = write_config(work_dir, settings)
    output = run_jaxdistill("jaxdistill.train", work_dir, config, until=r"step (\d+)/\1 ").output
    if re.search("Cannot (read|write) the teacher cache|does not fit in", output):
        sys.exit(f"The teacher cache did not work; is there free space in {work_dir}?\n{output}")
    return read_lines(config.with_suffix("") / "metrics.jsonl")


def run_peer(module: str, *arguments: object) -> ProcessResult:
    # jaxdistill makes glibc reuse freed memory, so give the peer the same advantage.
    allocator = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 2**40}
    return run_module(f"benchmarks.{module}", arguments, allocator)


def compute_speed(lines: Lines, key: str = "tokens") -> float:
    """Return tokens/s with compile time, as on CPU one thread may train while another compiles."""
    return sum(line[key] for line in lines) / sum(line["step_seconds"] for line in lines)


def run_module(
    module: str, arguments: Iterable[object], variables: dict[str, object], until: str = _NO_MATCH
) -> ProcessResult:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        started, timed_lines, is_done = time.perf_counter(), [], False
        for line in process.stdout:
            timed_lines.append((time.perf_counter() - started, line))
            if is_done := bool(re.match(until, line)):
                process.kill()
                break
        _, status, usage = os.wait4(process.pid, 0)
    result = ProcessResult(timed_lines, time.perf_counter() - started, usage.ru_maxrss * 1024)
    if status and not is_done:
        sys.exit(f"{module} failed:\n{result.output}")
    return result
