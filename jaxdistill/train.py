"""Train a student model. Repeat the command to resume an interrupted run."""

import argparse
from collections.abc import Sequence

from jaxdistill.cli.command import add_config_arguments, run_command
from jaxdistill.config import load_config
from jaxdistill.config.keys import describe_keys


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="jaxdistill train",
        description=__doc__,
        epilog=f"config keys and their defaults:\n{describe_keys()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_config_arguments(parser)
    arguments = parser.parse_args(argv)
    with run_command():
        config = load_config(arguments.config, arguments.overrides)
        from jaxdistill.training import train

        train(config)


if __name__ == "__main__":
    main()
