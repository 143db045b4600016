"""Command-line flags that are generated from the fields of a config schema."""

import argparse
import functools
from collections.abc import Mapping
from typing import Any

from jaxdistill.config.common import InferenceConfig
from jaxdistill.config.keys import format_default, get_description
from jaxdistill.config.loading import validate_config
from jaxdistill.config.overrides import parse_value
from jaxdistill.utils.errors import prefix_errors

GREEDY_HELP = "Decode greedily. Equivalent to --temperature 0."


class ConfigFlags[S: InferenceConfig]:
    def __init__(self, parser: argparse.ArgumentParser, schema: type[S], **positional: Any):
        """Add flags to `parser`. `positional` maps positional fields to their argparse options."""
        self._schema, self._positional = schema, positional
        add_argument = functools.partial(parser.add_argument, default=argparse.SUPPRESS)
        for name, field in schema.model_fields.items():
            description = get_description(field)
            if isinstance(field.default, int | float | str):
                description += f" Default: {format_default(name, field)}."
            if name in positional:
                add_argument(name, metavar=name.upper(), help=description, **positional[name])
            else:
                add_argument(self.format_key(name), help=description, required=field.is_required())
        add_argument(
            "--greedy", dest="temperature", action="store_const", const="0", help=GREEDY_HELP
        )

    def build_config(self, texts: Mapping[str, str], **values: Any) -> S:
        """Parse the flags' `texts`, and validate them together with the parsed `values`."""
        parsed = {}
        for name, text in texts.items():
            with prefix_errors(key=name):
                parsed[name] = parse_value(self._schema.model_fields[name].annotation, text)
        return validate_config(self._schema, parsed | values)

    def format_key(self, key: str) -> str:
        """Return the flag that sets config key `key`, or `key` if there is none."""
        name, _, subkey = self._schema.translate_key(key).partition(".")
        if name not in self._schema.model_fields:
            return key
        flag = name.upper() if name in self._positional else f"--{name.replace('_', '-')}"
        if subkey:
            return f"{flag} '{{{subkey}: ...}}'" if name in ("columns", "template_args") else key
        return flag
