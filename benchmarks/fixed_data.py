"""Times `dpo`, or `sft` with LoRA, against TRL on the same examples.

jaxdistill runs two epochs with no teacher cache, and the second is timed. Both timings exclude the
epoch's first step.
"""

import argparse
from pathlib import Path

from benchmarks import harness

_SETTINGS = {
    "dpo": {"objective": {"name": "dpo"}, "teacher": {"model": harness.STUDENT, "cache": False}},
    "lora": {"objective": {"name": "sft"}, "lora": {"rank": harness.LORA_RANK}},
}


def run_benchmark(options: argparse.Namespace, work_dir: Path) -> None:
    rows = harness.read_first_rows(options.data, options.steps * options.batch_size)
    job, data = "dpo" if "chosen" in rows[0] else "lora", work_dir / "rows.jsonl"
    settings = _SETTINGS[job] | {
        "student": {"model": harness.STUDENT},
        "data": {"train": str(harness.write_rows(data, rows)), "shuffle": False},
        "train": {"batch_size": options.batch_size, "epochs": 2},
    }

    def report_step_time(name: str, lines: harness.Lines) -> float:
        timed = lines[1 - options.steps :]
        seconds, tokens = (
            sum(line[k] for line in timed) / len(timed) for k in ("step_seconds", "tokens")
        )
        print(f"{name}: {seconds:.1f} s for {tokens:.0f} tokens; first loss {lines[0]['loss']:.3f}")
        return seconds

    seconds = report_step_time(f"jaxdistill {job}", harness.train_jaxdistill(work_dir, settings))
    flags = data, f"--job={job}", f"--batch-size={options.batch_size}"
    peer_seconds = min(
        report_step_time(f"TRL {flag}", harness.run_peer("trl_peer", *flags, flag).lines)
        for flag in (f"--microbatch={size}" for size in options.peer_microbatches)
    )
    print(f"Ratio to the fastest peer: {peer_seconds / seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", help="prompt, chosen and rejected for dpo; question and answer for LoRA"
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--peer-microbatches", type=int, nargs="+", default=[1, 2, 4])
    harness.run_main(run_benchmark, parser, "jax", "torch", "transformers", "trl", "peft")


if __name__ == "__main__":
    main()
