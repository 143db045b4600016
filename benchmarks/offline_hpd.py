"""Times `hpd` against PyTorch and `transformers`: with a live teacher, and over ten epochs.

jaxdistill runs `train` with its defaults, and all frameworks get the same examples in the same
order. The first step is each peer's warm-up. jaxdistill compiles during a first epoch, which the
live result excludes; the ten-epoch run reuses those compiled programs.
"""

import argparse
import math
import sys
from pathlib import Path

from benchmarks import harness

PEERS = {"dense loss": (), "responses only": ("--replies-only",)}


def check_same_workload(lines: harness.Lines, peer: harness.Lines) -> None:
    if [line["tokens"] for line in lines[: len(peer)]] != [line["tokens"] for line in peer]:
        sys.exit("The frameworks did not see the same tokens.")
    if not math.isclose(lines[0]["nll"], peer[0]["nll"], rel_tol=1e-2):
        sys.exit(f"The first step's NLL differs: {lines[0]['nll']} against {peer[0]['nll']}.")


def run_benchmark(options: argparse.Namespace, work_dir: Path) -> None:
    batch_size, steps = options.batch_size, options.steps
    rows = harness.read_first_rows(options.data, steps * batch_size)
    data = harness.write_rows(work_dir / "data.jsonl", rows)

    def train(objective: str, epochs: int, cache: bool | str) -> harness.Lines:
        settings = {
            "student": {"model": options.student},
            "teacher": {"model": options.teacher, "cache": cache},
            "objective": {"name": objective},
            "data": {"train": str(data), "shuffle": False},
            "train": {"batch_size": batch_size, "epochs": epochs},
        }
        return harness.train_jaxdistill(work_dir, settings)

    live = train("hpd", 2, cache=False)
    compiling = sum(line["compile_seconds"] for line in live)
    live_speed = harness.compute_speed(live[steps + 1 :])
    print(f"jaxdistill, live: {live_speed:.1f} tokens/s; compiling took {compiling:.0f} s")
    ten_epochs = train("hpd", 10, cache="auto")
    print(f"jaxdistill, ten epochs: {harness.compute_speed(ten_epochs):.1f} tokens/s")
    warm = harness.compute_speed(ten_epochs[steps:])
    sft = harness.compute_speed(train("sft", 3, cache=False)[steps:])
    print(f"From the cache {warm:.1f} tokens/s, and sft {sft:.1f}: {sft / warm:.2f} of its time")

    models = f"--student={options.student}", f"--teacher={options.teacher}"
    for name, flags in PEERS.items():
        speeds = []
        for microbatch in options.peer_microbatches:
            sizes = f"--batch-size={batch_size}", f"--microbatch={microbatch}"
            peer = harness.run_peer("torch_hpd", data, *models, *sizes, *flags)
            check_same_workload(live, peer.lines)
            speeds.append(harness.compute_speed(peer.lines[1:]))
            print(f"PyTorch, {name}, microbatch {microbatch}: {speeds[-1]:.1f} tokens/s")
        ratios = live_speed / max(speeds), harness.compute_speed(ten_epochs) / max(speeds)
        print("Ratio to the fastest peer: live {:.2f}, ten epochs {:.2f}".format(*ratios))


def main() -> None:
    parser = harness.build_parser(__doc__, "a file with question and answer columns, such as GSM8K")
    parser.add_argument("--steps", type=int, default=3, help="in an epoch")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--peer-microbatches", type=int, nargs="+", default=[1, 2, 4])
    harness.run_main(run_benchmark, parser, "jax", "torch", "transformers")


if __name__ == "__main__":
    main()
