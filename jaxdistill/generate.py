"""Generate completions for prompts, and write them as JSONL that `train` can read."""

import argparse
from collections.abc import Sequence

from jaxdistill.cli.command import run_command
from jaxdistill.cli.flags import ConfigFlags
from jaxdistill.config.generation import GenerationConfig
from jaxdistill.utils.errors import use_key_formatter


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxdistill generate", description=__doc__)
    flags = ConfigFlags(parser, GenerationConfig, model={})
    arguments = vars(parser.parse_args(argv))
    with run_command(), use_key_formatter(flags.format_key):
        prompt = arguments.pop("prompt", None)  # not parsed as YAML: `null` is a valid prompt
        config = flags.build_config(arguments, prompt=prompt)
        from jaxdistill.generation import generate

        generate(config)


if __name__ == "__main__":
    main()
