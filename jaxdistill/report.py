"""Write a self-contained HTML report on runs, evaluations or recipes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jaxdistill.cli.command import run_command
from jaxdistill.utils.files import resolve_path


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxdistill report", description=__doc__)
    input_help = "Output directories of runs, evaluations or recipes, or their parent directories."
    parser.add_argument("directories", metavar="DIRECTORY", nargs="+", help=input_help)
    output_help = "File to write. Default: DIRECTORY/report.html, or ./report.html for several."
    parser.add_argument("--output", metavar="FILE", help=output_help)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = create_parser().parse_args(argv)
    with run_command():
        from jaxdistill.reporting import write_report
        from jaxdistill.storage.run_directory import RunDirectory

        directories = list(map(resolve_path, arguments.directories))
        parent = directories[0] if len(directories) == 1 else Path()
        output = resolve_path(arguments.output or RunDirectory(parent).report)
        write_report(directories, output)
        print(f"The report is in {output}")


if __name__ == "__main__":
    main()
