"""Parses command-line values: `key=value` overrides and the arguments of flags."""

from typing import Any

from ruamel.yaml import YAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode

from jaxdistill.config.key_types import get_key_type, is_mapping_type, list_accepted_types
from jaxdistill.config.merging import nest_dotted_key
from jaxdistill.config.yaml_text import Reference, parse_yaml
from jaxdistill.utils.errors import UserError, prefix_errors

_MAX_KEY_LENGTH_IN_MESSAGE = 100


def parse_override(override: str, annotation: Any) -> dict[str, Any]:
    """Return the settings for `override`, whose key is a path into the type `annotation`."""
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override!r} is not of the form key=value, such as train.steps=100")
    with prefix_errors(key[:_MAX_KEY_LENGTH_IN_MESSAGE]):
        return nest_dotted_key(key, parse_value(get_key_type(annotation, *key.split(".")), text))


def parse_value(annotation: Any, text: str) -> Any:
    """Parse `text` as YAML, except where `annotation` takes it as text: `Note: be brief # x`."""
    accepted_types = list_accepted_types(annotation)
    if text != "null" and set(accepted_types) == {str}:
        return text
    try:
        value, node = parse_yaml(text)
    except YAMLError:
        return text  # such as the glob *.jsonl; validation names the key if text is invalid
    may_be_text = str in accepted_types or Any in accepted_types
    if may_be_text and text and not _is_yaml_literal(text, value, node, accepted_types):
        return text
    return value


def _is_yaml_literal(text: str, value: Any, node: Node | None, accepted_types: list[Any]) -> bool:
    """Return whether `text` is written as YAML, and does not merely contain `#`, `: ` or `- `."""
    if node is None:
        return False
    if isinstance(node, ScalarNode):
        is_explicit = node.style in ("'", '"') or text.startswith("!!")
        return is_explicit or isinstance(value, Reference) or node.value == text
    if isinstance(node, CollectionNode) and node.flow_style:
        return True
    if isinstance(node, MappingNode):
        return any(map(is_mapping_type, accepted_types))
    return list in accepted_types
