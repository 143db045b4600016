"""Run a recipe's stages and write its tables. Repeat the command to resume."""

import argparse
from collections.abc import Sequence

from jaxdistill.cli.command import run_command

_OVERRIDES = """overrides:
  output_dir=runs/mine          sets the parent directory of the stages' outputs
  inputs.student=MODEL          sets an input of the recipe
  train.steps=100               sets a config key in every stage that accepts it
  stages.sft.train.steps=100    sets a config key in one stage
  'grid.seed=[0, 1, 2]'         sweeps a key in every stage
  stages.sft=null               removes a stage"""


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxdistill reproduce",
        description=__doc__,
        epilog=_OVERRIDES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument, override_help = parser.add_argument, "Overrides of the recipe's keys."
    recipe_help = "YAML recipe file, or the name of a shipped recipe, such as paper/table2."
    add_argument("recipe", metavar="RECIPE", help=recipe_help)
    add_argument("overrides", metavar="key=value", nargs="*", default=[], help=override_help)
    add_argument("--dry-run", action="store_true", help="Only validate and list the stage runs.")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = create_parser().parse_intermixed_args(argv)
    with run_command():
        from jaxdistill.recipes.reading import load_recipe

        recipe = load_recipe(arguments.recipe, arguments.overrides)
        from jaxdistill.recipes.running import reproduce

        reproduce(recipe, arguments.dry_run)


if __name__ == "__main__":
    main()
