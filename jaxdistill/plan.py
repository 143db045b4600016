"""Validate a config, and estimate its memory use and training time without loading weights."""

import argparse
import os
from collections.abc import Sequence

from jaxdistill.cli.command import add_config_arguments, run_command
from jaxdistill.config import load_config


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxdistill plan", description=__doc__)
    add_config_arguments(parser)
    hardware_help = "Hardware to plan for, such as v5e-64, 2xv6e-256 or 8xH100. Default: this host."
    parser.add_argument("--hardware", help=hardware_help)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = create_parser().parse_intermixed_args(argv)
    with run_command():
        config = load_config(arguments.config, arguments.overrides)
        if arguments.hardware:  # do not initialize this host's accelerators
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
        from jaxdistill.training import plan

        plan(config, arguments.hardware)


if __name__ == "__main__":
    main()
