"""Compares the memory estimate with the measured peak of two steps on CPU.

The process's memory before it loads any weights is subtracted from the peak.
"""

import argparse
import re
from pathlib import Path

from benchmarks import harness
from benchmarks.memory import write_long_rows

_CASES = ("hpd", 800), ("hpd", 8000), ("kd", 2000), ("sft", 2000), ("mopd", 800)


def run_benchmark(options: argparse.Namespace, work_dir: Path) -> None:
    for objective, length in _CASES:
        data = write_long_rows(options, length, work_dir)
        settings = {
            "student": {"model": options.student},
            "teacher": None if objective == "sft" else {"model": options.teacher},
            "objective": {"name": objective},
            "data": {"train": str(data), "max_length": length},
            "train": {"batch_size": 1, "saved_samples": 0},
            "rollout": {"max_new_tokens": 64, "samples_per_prompt": 16},
        }
        before, run = (
            harness.run_jaxdistill(
                "jaxdistill.train", work_dir, harness.write_config(work_dir, settings), until=line
            )
            for line in ("Example", "step 2/2")
        )
        estimated = float(re.findall(r"Memory +about ([\d.]+) GiB", run.output)[0])
        measured = (run.peak_bytes - before.peak_bytes) / 2**30
        print(
            f"{objective}, {length} tokens: estimated {estimated:.2f} GiB, measured {measured:.2f} "
            f"({estimated / measured - 1:+.0%})"
        )


def main() -> None:
    parser = harness.build_parser(__doc__, "a file with an answer column, such as GSM8K")
    harness.run_main(run_benchmark, parser, "jax")


if __name__ == "__main__":
    main()
