"""Selects the one program in a response. The choice never depends on what passes the tests."""

import ast
import re
import sys
import textwrap
from collections.abc import Collection

from jaxdistill.rewards.code.suites import DEFINITIONS, Suite, parse_python

_BLOCK = re.compile(
    r"^( *+)(?:[^\n]*(?=```[Pp]y))?`{3,}([^`\n]*)\n"  # prose may share the line
    r"(.*?)(?:^ *`{3,}|``` *\r?$|\Z)",  # a truncated response may lack the closing fence
    re.MULTILINE | re.DOTALL,
)
_PYTHON_LABELS = ("python", "python3", "py", "py3", "")
_ANSWER_TAG = re.compile(r"</?answer>")
_CODE_TAG = re.compile(r"(?m)^\[(?:/?PYTHON|BEGIN|DONE)\] *$")  # Code Llama's, and MBPP's prompt's
# Not from the syntax tree: a later attempt that does not parse still replaces an earlier one.
_DEFINED_NAME = re.compile(r"^(?:(?:async def|def|class) +(\w+)|(\w+) *= *lambda\b)", re.MULTILINE)
_FIRST_STATEMENT = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)


def extract_program(response: str, suite: Suite) -> str:
    """Return the last block that defines a tested name, after what it needs from other blocks."""
    blocks = [_complete_block(block, suite) for block in _list_blocks(response)]
    ranks = [_rank_block(block, suite.tested_names) for block in blocks]
    solution = blocks.pop(max(range(len(blocks)), key=lambda index: (ranks[index], index)))
    if not blocks or not (tree := parse_python(solution)):
        return solution
    support = _select_support(tree, blocks, suite.tested_names)
    futures = [x for x in tree.body if isinstance(x, ast.ImportFrom) and x.module == "__future__"]
    body_start = futures[-1].end_lineno if futures else 0
    lines = solution.split("\n")
    return "\n".join([*lines[:body_start], *support, *lines[body_start:]])


def _list_blocks(response: str) -> list[str]:
    blocks: list[str] = []
    earlier_blocks, earlier_lines = set[tuple[str, ...]](), set[str]()
    if "<answer>" in response:
        response = _ANSWER_TAG.sub("\n", response)
    if "```" not in response:
        response = _CODE_TAG.sub("```", response)
    elif _starts_with_code(response):
        response = f"```\n{response}"
    for indent, label, body in _BLOCK.findall(response):
        block = re.sub(f"(?m)^{indent}", "", body)  # as in an item of a list
        lines = tuple(filter(None, map(str.strip, block.splitlines())))
        # An explanation quotes earlier lines. A whole definition is another attempt.
        is_excerpt = blocks and lines not in earlier_blocks and earlier_lines.issuperset(lines)
        if label.strip().lower() in _PYTHON_LABELS and (not is_excerpt or _has_definition(block)):
            blocks.append(block)
            earlier_blocks.add(lines)
            earlier_lines.update(lines)
    return blocks or [response]


def _starts_with_code(response: str) -> bool:
    """Return whether the first fence closes a block that the prompt opened."""
    head, _, tail = response.partition("```")
    return not tail.partition("\n")[0].strip() and _has_definition(head)


def _has_definition(block: str) -> bool:
    tree = parse_python(block)
    return bool(tree and any(isinstance(node, DEFINITIONS) for node in tree.body))


def _complete_block(block: str, suite: Suite) -> str:
    """An indented block continues the prompt's function, unless it defines that function."""
    first = _FIRST_STATEMENT.search(block)
    if not (first and first[1]):
        return block
    dedented = textwrap.dedent(block)
    is_whole = not suite.signature or _list_defined_names(dedented) & suite.tested_names
    return dedented if is_whole else suite.signature.rstrip() + "\n" + block


def _list_defined_names(block: str) -> set[str]:
    return {function or variable for function, variable in _DEFINED_NAME.findall(block)}


def _rank_block(block: str, tested_names: frozenset[str]) -> int:
    defined_names = _list_defined_names(block)
    if defined_names & tested_names:
        return 3
    if tested_names & set(re.findall(r"(?m)^(\w+) *=", block)):
        return 2
    return int(bool(defined_names))


def _select_support(
    solution: ast.Module, blocks: list[str], tested_names: Collection[str]
) -> list[str]:
    """Return the imports and last definitions in `blocks` that `solution` or the tests lack."""
    statements = [
        (node, block) for block in blocks if (tree := parse_python(block)) for node in tree.body
    ]
    definitions = {name: node for node, _ in statements for name in _list_bound_names(node)}
    resolved = {name for node in solution.body for name in _list_bound_names(node)}
    pending, selected = {"*", *tested_names, *_list_global_names(solution)}, set()
    while pending := pending - resolved:
        resolved.add(name := pending.pop())
        if node := definitions.get(name):
            selected.add(node)
            pending |= _list_global_names(node)
    return [_get_source(node, block) for node, block in statements if node in selected]


def _get_source(node: ast.stmt, block: str) -> str:
    decorators = (ast.get_source_segment(block, x) for x in getattr(node, "decorator_list", ()))
    return "".join(f"@{x}\n" for x in decorators) + str(ast.get_source_segment(block, node))


def _list_bound_names(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.ImportFrom(module, [ast.alias("*")]):
            return ["*"] if module in sys.stdlib_module_names else []
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return [(alias.asname or alias.name).partition(".")[0] for alias in aliases]
        case ast.Assign() | ast.AnnAssign():
            names = (x for x in ast.walk(node) if isinstance(x, ast.Name))
            return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []


def _list_global_names(tree: ast.AST) -> set[str]:
    """Return the names that `tree` reads and does not bind as a parameter or variable."""
    read, bound = set[str](), set[str]()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                read.add(name)
            case ast.Name(name) | ast.arg(name):
                bound.add(name)
    return read - bound
