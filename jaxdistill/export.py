"""Export a checkpoint of a run as a Hugging Face model directory."""

import argparse
import os
import typing
from collections.abc import Sequence

from jaxdistill.cli.command import run_command
from jaxdistill.config.common import ExportDtype


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxdistill export", description=__doc__)
    add_argument, dtypes = parser.add_argument, typing.get_args(ExportDtype)
    add_argument("run_dir", metavar="RUN_DIR", help="The output_dir of a training run.")
    add_argument("--checkpoint", default="last", help="Checkpoint: last (default), best or a step.")
    add_argument("--output", help="Directory to create. Default: RUN_DIR/model-STEP.")
    add_argument("--dtype", choices=dtypes, help="Weight dtype. Default: the run's export.dtype.")
    add_argument("--adapter", action="store_true", help="Export only the LoRA adapter, for PEFT.")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = create_parser().parse_args(argv)
    with run_command():
        os.environ.setdefault("JAX_PLATFORMS", "cpu")  # a training run may hold the accelerators
        from jaxdistill.training import export

        print(f"The model is in {export(**vars(arguments))}")


if __name__ == "__main__":
    main()
