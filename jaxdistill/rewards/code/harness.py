"""Runs a program against its tests. The sandbox executes this file's source; do not import it.

An exit status proves nothing, since a program may exit. Only the end of `main` prints `sentinel`.
"""

import ast
import contextlib
import functools
import random
import sys
import types
from builtins import exec  # bound now, in case a program replaces the builtin
from collections.abc import Callable
from posix import _exit, write
from typing import Any

PROGRAM_FILE, TEST_FILE = "<solution>", "/tmp/test_solution.py"
PYTEST_FIXTURES = {"capsys", "monkeypatch", "recwarn", "request", "subtests", "tmp_path", "tmpdir"}
PYTEST_ARGUMENTS = [
    *("-x", "-q", "--tb=no", "--assert=plain", "--capture=sys", "--noconftest"),
    "--disable-plugin-autoload",
    *(f"-pno:{plugin}" for plugin in ("cacheprovider", "faulthandler", "logging")),  # no /dev/null
    *(f"-pno:{plugin}" for plugin in ("unraisableexception", "threadexception", "doctest")),  # slow
]


class ScriptExit(BaseException):
    """The tests' own `sys.exit`, as opposed to the program's."""


class Instrumenter(ast.NodeTransformer):
    """Routes the tests' exits, compared values and plain test functions through a `Session`."""

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef) and statement.name.startswith("test"):
                statement.decorator_list = statement.decorator_list or [self._load("__track__")]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) in ("sys.exit", "exit", "quit", "SystemExit"):
            node.func = self._load("__exit_script__")
        elif getattr(node.func, "attr", "").startswith("assert"):  # such as assertEqual
            node.args = list(map(self._check_operand, node.args))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node.left, *node.comparators = map(self._check_operand, [node.left, *node.comparators])
        return self.generic_visit(node)

    def _check_operand(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Constant | ast.Starred):
            return node
        return ast.Call(self._load("__check_operand__"), [node], [])

    def _load(self, name: str) -> ast.Name:
        return ast.Name(name, ast.Load())


class Session:
    """One run of a row's tests. A failure counts even if a test runner catches it."""

    def __init__(self) -> None:
        self.has_failed = False
        self.allows_wildcards = False
        self.called_functions: set[str] = set()

    def run(self, preamble: str, program: str, tests: str) -> bool:
        tree = ast.fix_missing_locations(Instrumenter().visit(ast.parse(tests)))
        script = compile(tree, TEST_FILE, "exec")
        module = sys.modules["solution"] = types.ModuleType("solution")
        namespace = vars(module)
        random.seed(0)
        exec(preamble, namespace)
        # An example may call input(). The tests decide on what is defined by then.
        with contextlib.suppress(BaseException):
            exec(compile(program, PROGRAM_FILE, "exec"), namespace)
        program_names = dict(namespace)
        sys.modules["__main__"] = module
        namespace.update(__name__="__main__", __file__=TEST_FILE)
        namespace.update(__track__=self.track_function, __exit_script__=self.exit_script)
        namespace.update(__check_operand__=self.check_operand)
        self.allows_wildcards = "ANY" in tests or "__eq__" in tests  # the tests use wildcards
        with contextlib.ExitStack() as stack:
            if "pytest" in tests:
                import pytest

                patch_attribute(stack, pytest, "main", lambda *_, **__: 0)  # run_functions calls it
            run_test_cases = self.track_unittest(stack, module) if "unittest" in tests else None
            with contextlib.suppress(ScriptExit):
                exec(script, namespace)
            if run_test_cases:
                run_test_cases()
        if not self.has_failed:
            names = {k: v for k, v in namespace.items() if program_names.get(k) is not v}
            self.run_functions(names, "pytest" in tests, has_program=bool(program))
        return not self.has_failed

    def exit_script(self, status: object = None) -> None:
        self.has_failed |= bool(status)
        raise ScriptExit

    def check_operand(self, value: Any) -> Any:
        self.has_failed |= not self.allows_wildcards and is_wildcard(value)
        return value

    def track_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            self.called_functions.add(function.__name__)
            try:
                result = function(*arguments, **keywords)
            except AssertionError:
                self.has_failed |= not (arguments or keywords)  # a helper may be expected to raise
                raise
            except Exception:
                self.called_functions.discard(function.__name__)  # so that it runs again, uncaught
                raise
            self.has_failed |= result is False and not (arguments or keywords)
            return result

        return call

    def track_unittest(
        self, stack: contextlib.ExitStack, module: types.ModuleType
    ) -> Callable[[], None]:
        """Observe every `TestResult`. Return a function that runs the cases that have not run."""
        import unittest

        for name, value in list(vars(module).items()):  # the program's own cases do not count
            if is_test_case(value) and value.__module__ == "solution":
                delattr(module, name)
        results, started_ids = [], set()
        start_test, add_skip = unittest.TestResult.startTest, unittest.TestResult.addSkip
        initialize, test_program = unittest.TestResult.__init__, unittest.main

        def record_result(result: Any, *arguments: Any, **keywords: Any) -> None:
            results.append(result)
            initialize(result, *arguments, **keywords)

        def record_start(result: Any, test: Any) -> None:
            started_ids.add(test.id())
            start_test(result, test)

        def record_skip(result: Any, test: Any, reason: str) -> None:
            self.has_failed |= is_raised_by_program(sys.exc_info()[2])
            add_skip(result, test, reason)

        def run_main(*arguments: Any, **keywords: Any) -> Any:
            keywords["exit"] = False
            return test_program(*arguments, **keywords)

        def run_remaining_cases() -> None:
            classes = filter(is_test_case, list(vars(module).values()))
            suites = map(unittest.TestLoader().loadTestsFromTestCase, classes)
            cases: list[Any] = [case for suite in suites for case in suite]
            remaining = unittest.TestSuite(case for case in cases if case.id() not in started_ids)
            remaining.run(unittest.TestResult())
            self.has_failed |= not all(result.wasSuccessful() for result in results)

        patch_attribute(stack, unittest.TestResult, "__init__", record_result)
        patch_attribute(stack, unittest.TestResult, "startTest", record_start)
        patch_attribute(stack, unittest.TestResult, "addSkip", record_skip)
        patch_attribute(stack, unittest, "main", run_main)
        return run_remaining_cases

    def run_functions(self, names: dict[str, Any], uses_pytest: bool, has_program: bool) -> None:
        """Run the `test*` functions and `Test*` classes in `names` that the script did not."""
        tests = {k: v for k, v in names.items() if k.startswith(("test", "Test")) and callable(v)}
        pending = {
            name: value
            for name, value in tests.items()
            if name not in self.called_functions
            and not is_test_case(value)
            and (uses_pytest or list_parameters(value) <= PYTEST_FIXTURES)
        }
        has_setup = any(name.startswith(("setup_", "teardown_")) for name in names)
        needs_pytest = any(isinstance(x, type) or list_parameters(x) for x in pending.values())
        if not has_program and uses_pytest and "pytestmark" not in names:
            # Checking a data set must be fast, and a missing name fails without pytest too.
            self.has_failed = any(map(raises_name_error, pending.values()))
            if self.has_failed:
                return
        if pending and (uses_pytest or has_setup or needs_pytest):
            shared = {k: v for k, v in names.items() if k not in tests and not is_test_case(v)}
            self.run_pytest(shared | pending)
        else:  # importing pytest takes several times as long as the rest
            for function in pending.values():
                call_test(function)

    def run_pytest(self, names: dict[str, Any]) -> None:
        import pytest

        module = sys.modules["test_solution"] = types.ModuleType("test_solution")
        vars(module).update(names, __name__="test_solution", __file__=TEST_FILE)
        with open(TEST_FILE, "w"):  # pytest finds the file, and then the module that is loaded
            pass
        status = pytest.main([TEST_FILE, *PYTEST_ARGUMENTS], plugins=[self])
        self.has_failed |= status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)

    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
        names = pyfuncitem._fixtureinfo.argnames
        call_test(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
        return True

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.excinfo and not item.get_closest_marker("xfail"):  # the program may not skip a test
            self.has_failed |= is_raised_by_program(call.excinfo.tb)

    def pytest_keyboard_interrupt(self) -> None:
        self.has_failed = True  # pytest.exit can set any status


def call_test(function: Callable[..., Any], /, **arguments: Any) -> None:
    result = function(**arguments)
    if isinstance(result, types.CoroutineType):
        import asyncio

        result = asyncio.run(result)
    assert result is not False
    if isinstance(result, types.GeneratorType):  # nose's style: it yields calls
        for check, *values in result:
            check(*values)


def is_wildcard(value: Any, max_depth: int = 8) -> bool:
    """Return whether `value`, or the first item nested in it, claims to equal any object."""
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        return bool(items and max_depth) and is_wildcard(next(iter(items)), max_depth - 1)
    with contextlib.suppress(Exception):  # a real __eq__ may expect its own type
        return (value == object()) is True
    return False


def raises_name_error(function: Any) -> bool:
    if not hasattr(function, "pytestmark"):  # a mark may skip it
        try:
            function()
        except BaseException as error:
            return isinstance(error, NameError)
    return False


def list_parameters(function: Any) -> set[str]:
    """Return the names of the positional parameters that have no default."""
    function = getattr(function, "__wrapped__", function)
    if not isinstance(function, types.FunctionType):
        return set()
    count = function.__code__.co_argcount - len(function.__defaults__ or ())
    return set(function.__code__.co_varnames[:count])


def is_test_case(value: Any) -> bool:
    base = getattr(sys.modules.get("unittest"), "TestCase", ())
    return isinstance(value, type) and issubclass(value, base)


def is_raised_by_program(traceback: types.TracebackType | None) -> bool:
    while traceback and traceback.tb_frame.f_code.co_filename != PROGRAM_FILE:
        traceback = traceback.tb_next
    return traceback is not None


def patch_attribute(stack: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def main(runs: list[tuple[str, str, str]], sentinel: str) -> None:
    """Print `sentinel`, then a 1 or 0 for each preamble, program and tests in `runs`."""
    verdicts = ""
    for run in runs:
        try:
            verdicts += "1" if Session().run(*run) else "0"
        except BaseException:
            verdicts += "0"
    write(1, (sentinel + verdicts).encode())
    _exit(0)
