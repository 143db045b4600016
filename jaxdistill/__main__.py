"""Distill large language models with JAX. `jaxdistill COMMAND --help` describes each command."""

import argparse

from jaxdistill import evaluate, export, generate, plan, report, reproduce, train

_MODULES = train, plan, generate, evaluate, report, export, reproduce
COMMANDS = {module.__name__.removeprefix("jaxdistill."): module.main for module in _MODULES}


def main() -> None:
    parser = argparse.ArgumentParser(prog="jaxdistill", description=__doc__)
    parser.add_argument("command", choices=COMMANDS, help="Command to run.")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="Arguments of the command.")
    parsed = parser.parse_args()
    COMMANDS[parsed.command](parsed.arguments)


if __name__ == "__main__":
    main()
