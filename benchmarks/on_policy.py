"""Times on-policy distillation with exact reverse KL, or `grpo`, against TRL's trainer for it.

Both sample their own completions for the same prompts. The result is completion tokens per second
over whole steps, including generation and excluding the first step. jaxdistill runs two epochs,
and only its steps without compilation are timed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import harness

_REWARD = "benchmarks.harness:score_brevity"


def describe_steps(lines: harness.Lines, key: str) -> str:
    speed, loss = harness.compute_speed(lines[1:], key), lines[0]["loss"]
    mean_tokens = sum(line[key] for line in lines) / len(lines)
    return f"{speed:.1f} completion tokens/s, {mean_tokens:.0f} per step; first loss {loss:.3f}"


def run_benchmark(options: argparse.Namespace, work_dir: Path) -> None:
    rows = harness.read_first_rows(options.data, options.steps * options.batch_size)
    data = harness.write_rows(work_dir / "prompts.jsonl", rows)
    objectives = {
        "distillation": {
            "teacher": {"model": options.teacher},
            "objective": {"name": "gkd", "divergence": "reverse_kl"},
        },
        "grpo": {"objective": {"name": "grpo"}, "reward": {"name": _REWARD}},
    }
    settings = objectives[options.job] | {
        "student": {"model": options.student},
        "data": {"train": str(data), "shuffle": False},
        "train": {"batch_size": options.batch_size, "epochs": 2, "saved_samples": 0},
        "rollout": {
            "samples_per_prompt": options.rollouts,
            "max_new_tokens": options.max_new_tokens,
        },
    }
    all_lines = harness.train_jaxdistill(work_dir, settings)
    compiling = sum(line["compile_seconds"] for line in all_lines)
    timed = [line for line in all_lines if line["step"] == 1 or not line["compile_seconds"]]
    if len(timed) == 1:
        sys.exit("Every step compiled something; increase --steps.")
    print(f"jaxdistill: {describe_steps(timed, 'target_tokens')}; compiling took {compiling:.0f} s")
    sampling, total = (
        sum(line[f"{part}_seconds"] for line in timed[1:]) for part in ("rollout", "step")
    )
    print(f"{len(timed) - 1} steps timed; sampling takes {sampling / total:.0%} of them")

    names = "job", "student", "teacher", "batch_size", "rollouts", "max_new_tokens"
    job = [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in names]

    def time_peer(*flags: str) -> float:
        peer = harness.run_peer("trl_peer", data, *job, *flags).lines
        print(f"TRL {' '.join(flags)}: {describe_steps(peer, 'reply_tokens')}")
        return harness.compute_speed(peer[1:], "reply_tokens")

    flags = [f"--microbatch={size}" for size in options.peer_microbatches]
    best, flag = max((time_peer(flag), flag) for flag in flags)
    best = max(best, time_peer(flag, "--static-cache"))
    ratio = harness.compute_speed(timed[1:], "target_tokens") / best
    print(f"Ratio to the fastest peer: {ratio:.2f}")


def main() -> None:
    parser = harness.build_parser(__doc__, "a file with a question column, such as GSM8K")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4, help="prompts per step")
    parser.add_argument("--job", choices=["distillation", "grpo"], default="distillation")
    parser.add_argument("--rollouts", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--peer-microbatches", type=int, nargs="+", default=[2, 4, 8])
    harness.run_main(run_benchmark, parser, "jax", "torch", "transformers", "trl")


if __name__ == "__main__":
    main()
