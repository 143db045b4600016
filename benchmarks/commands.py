"""Times the commands' latency outside of steady-state training, and each objective's step."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness

_EVAL_SIZE, _BATCH_SIZE = 16, 8
_OFFLINE = ("sft", "seqkd", "rkld", "jsd", "kd", "hpd")
_ON_POLICY = ("mopd", "gkd", "minillm")


class Timings:
    def __init__(self, data: str, work_dir: Path):
        rows, self._work_dir = harness.read_first_rows(data, _EVAL_SIZE + _BATCH_SIZE), work_dir
        self._eval_file = harness.write_rows(work_dir / "eval.jsonl", rows[:_EVAL_SIZE])
        in_domains = (row | {"domain": "abcd"[i % 4]} for i, row in enumerate(rows[_EVAL_SIZE:]))
        self._data = {"train": str(harness.write_rows(work_dir / "train.jsonl", in_domains))}
        self._settings = {
            "student": {"model": harness.STUDENT},
            "teacher": {"model": harness.TEACHER, "cache": False},
            "data": self._data | {"shuffle": False},
            "train": {"batch_size": _BATCH_SIZE, "steps": 3},
        }

    def time_commands(self) -> None:
        with_eval = {"data": self._data | {"eval": str(self._eval_file)}}
        config = harness.write_config(self._work_dir, self._settings | with_eval)
        print(f"train --help: {self._run('train', '--help').seconds:.1f} s")
        config_error = self._run("train", config, "train.step=1", until="error")
        print(f"A config error: {config_error.seconds:.1f} s")
        for caches in "empty", "warm":
            directory = self._work_dir / caches
            run = self._run("train", config, f"output_dir={directory}")
            prefixes = "Cache", "step 0 valid", "step 1/", "step 3/", "step 3 valid", "The model"
            checked, evaluated, stepped, trained, scored, done = map(run.find_line_time, prefixes)
            print(
                f"train, {caches} caches: checks end at {checked:.0f} s, the first evaluation at "
                f"{evaluated:.0f} s, the first step at {stepped:.0f} s. The last evaluation takes "
                f"{scored - trained:.1f} s, saving and exporting {done - scored:.1f} s"
            )
        (directory / "model").rename(self._work_dir / "model")
        restart = self._run("train", directory / "config.yaml")
        print(f"A restart from the last checkpoint, through to the export: {restart.seconds:.0f} s")
        export = self._run("export", directory, "--output", directory / "again")
        print(f"export: {export.seconds:.0f} s")
        for caches in "empty", "warm":
            prompt = "--prompt=Why is the sky blue?", "--max-new-tokens=64", "--greedy"
            seconds = self._run("generate", harness.STUDENT, *prompt).seconds
            print(f"generate, 64 tokens, {caches} caches: {seconds:.0f} s")
        for caches in "empty", "warm":
            task = self._eval_file, "--kind=exact", "--max-new-tokens=64"
            run = self._run("evaluate", harness.STUDENT, *task, f"--output={directory / caches}")
            print(f"evaluate, {_EVAL_SIZE} problems, {caches} caches: {run.seconds:.0f} s")
        print(f"report: {self._run('report', directory).seconds:.1f} s")

    def time_objectives(self) -> None:
        for name in _OFFLINE + _ON_POLICY:
            self._time_steps(name, {"objective": {"name": name}})

    def time_teachers(self) -> None:
        """A teacher's `cache_max_gib` is unused here, but makes it a distinct model."""
        teacher, mopd = self._settings["teacher"], {"objective": {"name": "mopd"}}
        teachers = {domain: teacher | {"cache_max_gib": i + 1} for i, domain in enumerate("abcd")}
        self._time_steps("mopd, one teacher", mopd)
        self._time_steps("mopd, four teachers", mopd | {"teacher": None, "teachers": teachers})

    def _time_steps(self, title: str, settings: dict[str, Any]) -> None:
        rollout = {"max_new_tokens": 64, "samples_per_prompt": 4}
        overrides = {"rollout": rollout, "train": self._settings["train"] | {"saved_samples": 0}}
        lines = harness.train_jaxdistill(self._work_dir, self._settings | overrides | settings)
        for line in lines:  # rollouts can compile a new shape at any step
            line["step_seconds"] -= line["compile_seconds"]
        tokens = harness.compute_speed(lines[1:])
        loss_tokens = harness.compute_speed(lines[1:], "target_tokens")
        print(f"{title}: {tokens:.0f} tokens/s, of which {loss_tokens:.0f} are loss tokens")

    def _run(self, name: str, *arguments: object, **options: str) -> harness.ProcessResult:
        return harness.run_jaxdistill(f"jaxdistill.{name}", self._work_dir, *arguments, **options)


def main() -> None:
    names = ["commands", "objectives", "teachers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file of prompts and responses")
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_dir:
        timings = Timings(options.data, Path(work_dir))
        for name in options.jobs:
            getattr(timings, f"time_{name}")()


if __name__ == "__main__":
    main()
