"""Peak resident memory of `hpd` on one long example, against PyTorch with gradient checkpointing.

Each runs two steps, so that the optimizer state is allocated. jaxdistill also saves and exports.
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import harness

_TEMPLATE_TOKENS = 32


def write_long_rows(options: argparse.Namespace, length: int, work_dir: Path) -> Path:
    """Write two examples of nearly `length` tokens."""
    tokenizer = AutoTokenizer.from_pretrained(options.student)
    text = "\n".join(row["answer"] for row in harness.read_first_rows(options.data, length // 8))
    ids = tokenizer.encode(text, truncation=True, max_length=length - _TEMPLATE_TOKENS)
    row = {"question": "Go", "answer": tokenizer.decode(ids)}
    return harness.write_rows(work_dir / "long.jsonl", [row] * 2)


def run_benchmark(options: argparse.Namespace, work_dir: Path) -> None:
    data = write_long_rows(options, options.length, work_dir)
    settings = {
        "student": {"model": options.student},
        "teacher": {"model": options.teacher},
        "data": {"train": str(data), "max_length": options.length},
        "train": {"batch_size": 1},
    }
    config = harness.write_config(work_dir, settings)
    peak_bytes = harness.run_jaxdistill("jaxdistill.train", work_dir, config).peak_bytes
    last = harness.read_lines(config.with_suffix("") / "metrics.jsonl")[-1]
    speed = harness.compute_speed([last])
    print(f"jaxdistill: {peak_bytes / 1e9:.2f} GB, {last['tokens']} tokens at {speed:.1f}/s")
    flags = f"--student={options.student}", f"--teacher={options.teacher}", "--checkpointing"
    # With glibc's defaults, which use less memory than the settings of `run_peer`.
    arguments = data, *flags, "--batch-size=1", "--microbatch=1"
    peer = harness.run_module("benchmarks.torch_hpd", arguments, {})
    speed = harness.compute_speed(peer.lines[1:])
    print(f"PyTorch: {peer.peak_bytes / 1e9:.2f} GB, at {speed:.1f}/s")
    print(f"Ratio: {peak_bytes / peer.peak_bytes:.2f}")


def main() -> None:
    parser = harness.build_parser(__doc__, "a file with an answer column, such as GSM8K")
    parser.add_argument("--length", type=int, default=4096)
    harness.run_main(run_benchmark, parser, "jax", "torch", "transformers")


if __name__ == "__main__":
    main()
