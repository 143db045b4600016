"""Times the `generate` command against `transformers`, on the same prompts.

The result is completion tokens per second, including prefill, excluding loading and compilation.
"""

import argparse
import re
from pathlib import Path

from benchmarks import harness


def run_benchmark(options: argparse.Namespace, work_dir: Path) -> None:
    rows = harness.read_first_rows(options.data, options.prompts)
    data = harness.write_rows(work_dir / "prompts.jsonl", rows)
    output_file = work_dir / "completions.jsonl"
    job_flags = [f"--max-new-tokens={options.max_new_tokens}"]
    job_flags += [f"--top-p={options.top_p}"] if options.top_p else []
    files = f"--prompts={data}", f"--output={output_file}"
    run = harness.run_jaxdistill("jaxdistill.generate", work_dir, options.model, *files, *job_flags)
    [times] = re.findall(r"in ([\d.]+) s, of which ([\d.]+) s compiling", run.output)
    seconds, compiling = map(float, times)
    tokens = sum(line["reply_tokens"] for line in harness.read_lines(output_file))
    throughput = tokens / (seconds - compiling)
    print(f"jaxdistill: {throughput:.1f} tokens/s, {tokens} in total; compiling took {compiling} s")

    peer_throughputs = []
    for size in options.peer_batches:
        for cache in (), ("--static-cache",):
            flags = f"--model={options.model}", f"--batch-size={size}", *cache
            [peer] = harness.run_peer("torch_generate", data, *job_flags, *flags).lines
            peer_throughputs.append(peer["reply_tokens"] / peer["seconds"])
            print(
                f"transformers, batch {size}, {'static' if cache else 'dynamic'} cache: "
                f"{peer_throughputs[-1]:.1f} tokens/s, {peer['reply_tokens']} in total",
                flush=True,
            )
    print(f"Ratio to the fastest peer: {throughput / max(peer_throughputs):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file with a question column, such as GSM8K")
    parser.add_argument("--model", default=harness.STUDENT)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[32, 64])
    harness.run_main(run_benchmark, parser, "jax", "torch", "transformers")


if __name__ == "__main__":
    main()
