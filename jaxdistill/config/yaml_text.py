"""YAML parsing and dumping, with limits on depth and on the expansion of aliases."""

import contextlib
import dataclasses
import io
from typing import IO, Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from jaxdistill.utils.errors import UserError

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 50
DEPTH_MESSAGE = f"lists and mappings may be nested at most {MAX_CONFIG_DEPTH} levels deep"

_CORE_TAG_PREFIX = "tag:yaml.org,2002:"


@dataclasses.dataclass(frozen=True)
class Reference:
    """A recipe's `!from STAGE`, `!best STAGE` or `!input NAME`: a tag, so that no text is one."""

    tag: str
    name: str

    def __repr__(self) -> str:
        return f"{self.tag} {self.name}"


class Scalar(str):
    """The source text of a number or boolean. Its key's type selects the text or the `value`."""

    value: int | float | bool


class _Constructor(SafeConstructor):
    """Constructs references and `Scalar`s, and leaves dates as text."""

    def construct_reference(self, node: ScalarNode) -> Reference:
        return Reference(str(node.tag), self.construct_scalar(node))

    def construct_with_source_text(self, node: ScalarNode) -> str:
        text = self.construct_scalar(node)
        with contextlib.suppress(ValueError, LookupError):  # such as 0x_, which has no value
            scalar = Scalar(text)
            scalar.value = SafeConstructor.yaml_constructors[node.tag](self, node)
            return scalar
        return text


for _name in "int", "float", "bool":
    _Constructor.add_constructor(_CORE_TAG_PREFIX + _name, _Constructor.construct_with_source_text)
for _name in "timestamp", "value":  # `value` is the tag of a lone =
    _Constructor.add_constructor(_CORE_TAG_PREFIX + _name, _Constructor.construct_yaml_str)
for _tag in "!from", "!best", "!input":
    _Constructor.add_constructor(_tag, _Constructor.construct_reference)


def parse_yaml(source: str | IO[bytes]) -> tuple[Any, Node | None]:
    """Return the value of `source` and its root node, which is None for an empty document.

    Raises:
        YAMLError: `source` is not valid YAML.
        UserError: It exceeds `MAX_CONFIG_DEPTH` or `MAX_CONFIG_BYTES` with its aliases expanded.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.max_depth = MAX_CONFIG_DEPTH + 1  # ruamel counts the innermost scalar
    try:
        root = yaml.compose(source)
    except MaxDepthExceededError as error:
        raise UserError(DEPTH_MESSAGE) from error
    if root is None:
        return None, None
    _check_expanded_size(root)
    try:
        return yaml.constructor.construct_document(root), root
    except TypeError as error:  # an unhashable key, as in {[[a]]: b}
        raise YAMLError(str(error)) from error


def dump_yaml(value: Any) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, stream)
    return stream.getvalue()


def _check_expanded_size(root: Node) -> None:
    """Measure `root` as if each alias were a copy. A cyclic alias exceeds the depth limit."""
    sizes: dict[tuple[int, int], int] = {}

    def measure_node(node: Node, depth: int) -> int:
        if isinstance(node, ScalarNode):
            return 1 + len(node.value)
        if depth > MAX_CONFIG_DEPTH:
            raise UserError(DEPTH_MESSAGE)
        if (id(node), depth) not in sizes:
            entries = node.value if isinstance(node, MappingNode) else [node.value]
            sizes[id(node), depth] = 1 + sum(
                measure_node(child, depth + 1) for entry in entries for child in entry
            )
        return sizes[id(node), depth]

    if measure_node(root, 1) > MAX_CONFIG_BYTES:
        raise UserError(f"a config with its aliases expanded exceeds {MAX_CONFIG_BYTES:,} bytes")
