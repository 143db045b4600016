"""Stores a tiny half-finished run in the current format: `python -m tests.store_run`."""

import json
import os
import shutil
from pathlib import Path

from jaxdistill import api
from jaxdistill.storage.run_directory import FORMAT_VERSION
from tests import builders

STORED_RUNS = Path(__file__).parent / "data/stored_runs"
SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}
SETTINGS = {
    "output_dir": "run",
    "student": {"model": "base"},
    "teacher": {"model": "base", "cache": False},
    "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
    "train": {"steps": 4, "batch_size": 3, "eval_every": 2, "saved_samples": 1},
    "optimizer": {"learning_rate": 1e-2},
    "checkpoint": {"every": 2},
}


def main():
    directory = STORED_RUNS / f"format-{FORMAT_VERSION}"
    directory.mkdir(parents=True)  # a stored run is never overwritten
    os.chdir(directory)
    builders.write_model(Path("base"), builders.make_tokenizer(), **SIZES)
    rows = builders.make_echo_rows(10)
    builders.write_jsonl(Path("train.jsonl"), rows[:8])
    builders.write_jsonl(Path("eval.jsonl"), rows[8:])
    result = api.train(api.Config(**SETTINGS))
    builders.write_jsonl(Path("final_metrics.jsonl"), builders.drop_timings(result.metrics))
    shutil.copy(result.model_dir / "model.safetensors", "final_weights.safetensors")
    builders.rewind(Path("run"), 2)
    _remove_host_details(Path("run"))


def _remove_host_details(run):
    shutil.rmtree(run / "tensorboard")  # named after the host
    for name in ".lock", "report.html":
        (run / name).unlink(missing_ok=True)
    for marker in run.rglob("commit_success.txt"):  # holds its own path
        marker.write_text("")
    record = json.loads((run / "run.json").read_bytes())
    record["pins"] |= {"directory": ".", "date": str(builders.DATE)}
    (run / "run.json").write_text(json.dumps(record, indent=2))


if __name__ == "__main__":
    main()
