"""Times the pipeline from a data file to packed microbatches, with a negligibly small model."""

import argparse
import concurrent.futures
import itertools
import os
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from jaxdistill.config import load_config
from jaxdistill.data.stream import prefetch_batches
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.training.preparation import prepare_training

_PACKING_SECONDS = 3


def time_pipeline(title: str, data: Path, work_dir: Path) -> None:
    settings = {
        "student": {"model": str(work_dir), "init": "random", "tokenizer": harness.STUDENT},
        "objective": {"name": "sft"},
        "data": {"train": str(data), "max_length": 8192},
    }
    config = harness.write_config(work_dir, settings)
    cold, warm = (
        harness.run_jaxdistill("jaxdistill.train", work_dir, config, until="Example")
        for _ in range(2)
    )
    # In a subprocess, because the commands would inherit this process's peak memory.
    with concurrent.futures.ProcessPoolExecutor(1) as process:
        packing = process.submit(_measure_packing_speed, config, work_dir).result()
    print(
        f"{title}: ready in {cold.seconds:.0f} s and {cold.peak_bytes / 1e9:.2f} GB, "
        f"again in {warm.seconds:.1f} s; packs {packing:,.0f} tokens/s"
    )


def _measure_packing_speed(file: Path, work_dir: Path) -> float:
    config = load_config(file, ["train.steps=1000000"])
    os.environ["XDG_CACHE_HOME"] = str(work_dir)
    job = prepare_training(config, Hardware.detect(), ResolvedInputs(), lambda _: None)
    batches = iter(prefetch_batches(job.batches))
    tokens, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _PACKING_SECONDS:
        tokens += next(batches).token_count
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file with question and answer columns, such as GSM8K")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    rows = harness.read_first_rows(options.data, 10_000)
    answers = itertools.cycle(row["answer"] for row in rows)
    files = {f"{n:,} rows": itertools.islice(itertools.cycle(rows), n) for n in options.rows}
    files["100,000 very short rows"] = ({"question": i, "answer": i % 7} for i in range(100_000))
    files["1,000 rows of about 4,000 tokens"] = (
        {"question": i, "answer": "\n".join(itertools.islice(answers, 32))} for i in range(1000)
    )
    with tempfile.TemporaryDirectory() as directory:
        work_dir = Path(directory)
        shape = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
        harness.write_rows(
            work_dir / "config.json", [{"model_type": "llama", "vocab_size": 49_152} | shape]
        )
        for title, lines in files.items():
            time_pipeline(title, harness.write_rows(work_dir / "data.jsonl", lines), work_dir)


if __name__ == "__main__":
    main()
