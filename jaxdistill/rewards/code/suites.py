"""Reads a row's tests, and rejects those that cannot run in the sandbox."""

import ast
import builtins
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxdistill.utils.errors import UserError

# All that `read_suite` reads, besides the prompt.
TEST_COLUMNS = ("tests", "test_list", "test_setup_code", "test_imports", "test", "entry_point")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_IMPORTABLE_MODULES = sys.stdlib_module_names | {"numpy", "pytest", "solution", "__main__"}
_PARSE_LOCK = threading.Lock()  # threads that overlap in catch_warnings leave all warnings off


class Suite(NamedTuple):
    tests: str
    preamble: str  # runs before the program
    signature: str  # the head of a function, which a response may continue
    tested_names: frozenset[str]  # what the tests use and do not define


def read_suite(row: Mapping[str, Any]) -> Suite:
    tests = _read_code(row, "tests") or _read_code(row, "test_list") or _read_code(row, "test")
    if not tests:
        raise UserError(
            "the code reward finds no tests; a row needs tests, or test_list, or test, "
            f"and this one has {[name for name in row if row[name]]}"
        )
    tests = f"{_read_code(row, 'test_setup_code')}\n{tests}"
    preamble, signature = _read_code(row, "test_imports"), ""
    if entry_point := _read_code(row, "entry_point"):
        if _needs_check_call(_parse_tests(tests), is_humaneval=bool(row.get("test"))):
            tests += f"\nif check({entry_point}) is False: raise SystemExit(1)"
        signature = row["prompt"] if isinstance(row.get("prompt"), str) else ""
        # The prompt has imports and helpers that a response need not repeat, unless it is prose.
        statements = tree.body if (tree := parse_python(signature)) else []
        if any(isinstance(x, (*DEFINITIONS, ast.Import, ast.ImportFrom)) for x in statements):
            preamble = f"{signature}\n{preamble}"
    tree = _parse_tests(tests)
    for module in (*_list_imports(_parse_tests(preamble)), *_list_imports(tree)):
        if module not in _IMPORTABLE_MODULES:
            raise UserError(
                f"the row's tests import {module}, but the sandbox has only the standard library, "
                "numpy, pytest, and the program under test as the module solution"
            )
    return Suite(tests, preamble, signature, _list_tested_names(tree))


def parse_python(source: str) -> ast.Module | None:
    try:
        return _parse_tests(source)
    except UserError:
        return None


def _parse_tests(source: str) -> ast.Module:
    try:
        with _PARSE_LOCK, warnings.catch_warnings(action="ignore"):  # of a data set's odd escapes
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"the row's tests are not valid Python: {error}") from error


def _read_code(row: Mapping[str, Any], column: str) -> str:
    value = row.get(column) or ""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise UserError(f"the {column} column must hold Python, as text or a list of texts")
    return "\n".join(lines)


def _needs_check_call(tree: ast.Module, is_humaneval: bool) -> bool:
    """Outside HumanEval's `test` column, a `check` that the tests call is only their helper."""
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    checks = [node.args for node in functions if node.name == "check"]
    is_called = any(isinstance(x, ast.Name) and x.id == "check" for x in ast.walk(tree))
    takes_candidate = any(len(x.args) - len(x.defaults) <= 1 <= len(x.args) for x in checks)
    return takes_candidate and (is_humaneval or not is_called)


def _list_imports(node: ast.AST) -> Iterator[str]:
    """Yield the top-level packages that `node` imports, unless it handles their absence."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield "." * node.level + (node.module or "").partition(".")[0]
    elif isinstance(node, ast.stmt | ast.Module) and not isinstance(node, ast.Try):
        for child in ast.iter_child_nodes(node):
            yield from _list_imports(child)


def _list_tested_names(tree: ast.Module) -> frozenset[str]:
    used, bound = set[str](), set[str]()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()) | ast.Attribute(ast.Name("solution"), name):
                used.add(name)
            case ast.ImportFrom("solution", aliases):
                used.update(alias.name for alias in aliases if alias.name != "*")
            case ast.ImportFrom(_, aliases) | ast.Import(aliases):
                bound.update((alias.asname or alias.name).partition(".")[0] for alias in aliases)
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
    names = used - bound
    return frozenset(names - vars(builtins).keys() or names)  # a task may redefine a builtin
