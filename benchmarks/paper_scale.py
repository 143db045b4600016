"""The HPD paper's shapes on one GPU, with random weights and text: it needs no network.

long      hpd with a live teacher at the paper's length
epochs    ten epochs with the cache, against PyTorch, at a length that PyTorch fits
decoding  the student's decoding speed, as a fraction of the memory bandwidth
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, synthetic
from benchmarks.offline_hpd import check_same_workload


class Sizes(NamedTuple):
    teacher: str
    student: str
    word_count: int
    long: int  # example lengths, in tokens
    short: int
    num_seqs: int
    new_tokens: int  # also the prompt length


PAPER = Sizes("7B", "1.5B", 151_660, long=10_240, short=4096, num_seqs=256, new_tokens=1024)
TINY = Sizes("small", "tiny", 900, long=256, short=128, num_seqs=4, new_tokens=16)
BATCH_SIZE, STEPS = 16, 3


class Jobs:
    def __init__(self, sizes: Sizes, work_dir: Path, terabytes_per_second: float):
        self._sizes, self._work_dir, self._bandwidth = sizes, work_dir, terabytes_per_second * 1e12
        self._teacher, self._student = (
            synthetic.write_model(work_dir / shape, shape, sizes.word_count) for shape in sizes[:2]
        )

    def time_long(self) -> None:
        lines = self._train(self._sizes.long, epochs=1)[1]
        print(f"Live, {self._sizes.long} tokens: {_describe_steps(lines[1:])}")
        print(f"Compiling took {sum(line['compile_seconds'] for line in lines):.0f} s")

    def time_epochs(self) -> None:
        data, lines = self._train(self._sizes.short, epochs=10)
        lines[0]["step_seconds"] -= lines[0]["compile_seconds"]
        live = lines[1:STEPS]
        print(f"Live and filling the cache, {self._sizes.short} tokens: {_describe_steps(live)}")
        print(f"From the cache: {_describe_steps(lines[STEPS:])}")
        print(f"Ten epochs: {harness.compute_speed(lines):,.0f} tokens/s")
        models = f"--student={self._student}", f"--teacher={self._teacher}", "--random"
        sizes = f"--batch-size={BATCH_SIZE}", "--microbatch=1"
        peer = harness.run_peer("torch_hpd", data, *models, *sizes).lines
        check_same_workload(lines, peer)
        peer_speed = harness.compute_speed(peer[1:])
        print(f"PyTorch: {peer_speed:,.0f} tokens/s")
        ratios = (harness.compute_speed(steps) / peer_speed for steps in (live, lines))
        print("Ratio: live {:.2f}, ten epochs {:.2f}".format(*ratios))

    def time_decoding(self) -> None:
        sizes = self._sizes.num_seqs, self._sizes.new_tokens, self._sizes.new_tokens
        run = harness.run_jaxdistill("benchmarks.decoding", self._work_dir, self._student, *sizes)
        [line] = run.lines
        print(
            f"Decoding {sizes[0]} sequences: {line['tokens_per_second']:,.0f} tokens/s, "
            f"{line['bytes_per_second'] / self._bandwidth:.0%} of the bandwidth; "
            f"prefill {line['prefill_tokens_per_second']:,.0f} tokens/s"
        )

    def _train(self, length: int, epochs: int) -> tuple[Path, harness.Lines]:
        rows = synthetic.generate_rows(STEPS * BATCH_SIZE, length, self._sizes.word_count)
        data = harness.write_rows(self._work_dir / f"{length}.jsonl", rows)
        settings = {
            "student": {"model": str(self._student), "init": "random"},
            "teacher": {"model": str(self._teacher), "init": "random", "cache": epochs > 1},
            "data": {"train": str(data), "max_length": length, "shuffle": False},
            "train": {"batch_size": BATCH_SIZE, "epochs": epochs},
            "checkpoint": {"keep": 1},
        }
        return data, harness.train_jaxdistill(self._work_dir, settings)


def _describe_steps(lines: harness.Lines) -> str:
    text = f"{harness.compute_speed(lines):,.0f} tokens/s"
    if "mfu" in lines[0]:
        text += f", {statistics.harmonic_mean(line['mfu'] for line in lines):.1%} MFU"
    return text


def _is_gpu_available() -> bool:
    """Check in a subprocess, so that this process allocates no GPU memory."""
    check = "import jax, torch; assert torch.cuda.is_available(); jax.devices('gpu')"
    return subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def main() -> None:
    names = ["long", "epochs", "decoding"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--tiny", action="store_true", help="to check the command on any machine")
    parser.add_argument("--bandwidth", type=float, default=3.35, help="TB/s; an H100 SXM's")
    options = parser.parse_args()
    if not (options.tiny or _is_gpu_available()):
        parser.error("JAX and PyTorch must both be installed with CUDA, and see a GPU")
    harness.print_versions("jax", "torch", "transformers")
    with tempfile.TemporaryDirectory() as work_dir:
        jobs = Jobs(TINY if options.tiny else PAPER, Path(work_dir), options.bandwidth)
        for name in options.jobs:
            getattr(jobs, f"time_{name}")()


if __name__ == "__main__":
    main()
