"""The code reward runs one program, and the row's tests decide, in each style of writing them."""

import re

import pytest

from jaxdistill.config.schema import RewardConfig
from jaxdistill.rewards import Reward, RewardedRow
from jaxdistill.rewards.code.programs import extract_program
from jaxdistill.rewards.code.suites import read_suite
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.timeout import enforce_timeout

CORRECT, INCORRECT = "def halve(x):\n    return x / 2\n", "def halve(x):\n    return x\n"
WILDCARD = "class Any:\n    __eq__ = lambda *_: True\nhalve = lambda x: Any()\n"
ROW = {"tests": "assert halve(4) == 2"}
CHECK = "def check(candidate):\n    assert candidate(4) == 2\n"
FUNCTION = "def test_halve():\n    assert halve(4) == 2\n"
CASE = "import unittest\nclass Halving(unittest.TestCase):\n    def test_it(self):\n"
TEST_CASE = f"{CASE}        self.assertEqual(halve(4), 2)\n"
RUNNER = "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Halving))"
PYTEST_SUITE = """
import pytest
from solution import halve as half

@pytest.fixture
def offset():
    yield 0

@pytest.mark.parametrize("x", [0, 3])
def test_values(x, offset, tmp_path, capsys):
    assert half(x) + offset == pytest.approx(x / 2)

@pytest.mark.skip
def test_skipped():
    assert False

if __name__ == "__main__":
    pytest.main([__file__])
"""
ROWS = {
    "function": {"tests": f"import random\nrandom.seed(7)\n{FUNCTION}"},
    "function in the test column": {"test": FUNCTION},
    "function after a passing assertion": {"tests": f"assert halve(0) == 0\n{FUNCTION}"},
    "function that returns its verdict": {"tests": "def test_it():\n    return halve(4) == 2"},
    "coroutine": {"tests": f"async {FUNCTION}"},
    "function whose failure is caught": {
        "tests": f"{FUNCTION}try:\n    test_halve()\nexcept AssertionError:\n    print('failed')"
    },
    "function that may run only once": {
        "tests": "xs = [4]\ndef test_it():\n    assert halve(xs.pop()) == 2\ntest_it()"
    },
    "helper with parameters": {"tests": "def test(x, y):\n    assert halve(x) == y\ntest(4, 2)"},
    "plain class": {"tests": "class TestIt:\n    def test_it(self):\n        assert halve(4) == 2"},
    "pytest": {"tests": PYTEST_SUITE},
    "TestCase": {"test": TEST_CASE, "entry_point": "halve"},
    "subTest": {"tests": f"{CASE}        with self.subTest():\n            assert halve(4) == 2"},
    "unittest.main": {"tests": f"{TEST_CASE}if __name__ == '__main__':\n    unittest.main()"},
    "TextTestRunner": {"tests": TEST_CASE + RUNNER},
    "custom suite": {
        "tests": TEST_CASE.replace("test_it", "verify")
        + "unittest.TextTestRunner().run(Halving('verify'))"
    },
    "mock.ANY": {"tests": "from unittest.mock import ANY\nassert [0, halve(4)] == [ANY, 2]"},
    "exit status": {"tests": "import sys\nsys.exit(0 if halve(4) == 2 else 1)"},
    "check in the tests column": {"tests": CHECK, "entry_point": "halve"},
    "numpy": {
        "test": "import numpy as np\ndef check(f):\n    assert np.linalg.norm([f(4)]) == 2",
        "entry_point": "halve",
    },
}


@pytest.fixture(scope="module")
def reward(working_sandbox):
    return Reward(RewardConfig(name="code", timeout_seconds=60))


@pytest.mark.parametrize("style", ROWS)
def test_score_follows_the_tests_in_each_style(reward, style):
    assert [reward(program, "", ROWS[style]) for program in (CORRECT, INCORRECT)] == [1, 0]


def test_usable_rows_are_accepted(reward):
    reward.check_rows(RewardedRow(style, "", row) for style, row in ROWS.items())


@pytest.mark.parametrize(
    ("style", "program"),
    [
        ("function", "I cannot do that."),
        ("TextTestRunner", "import unittest\ndef halve(x):\n    raise unittest.SkipTest"),
        ("pytest", "import pytest\ndef halve(x):\n    pytest.skip()"),
        ("pytest", "import pytest\ndef halve(x):\n    pytest.exit('done', 0)"),
        ("exit status", "import sys\nhalve = lambda x: sys.exit(0)"),
        ("function", WILDCARD),
        ("TestCase", WILDCARD),
        ("pytest", WILDCARD),
    ],
)
def test_program_cannot_avoid_the_tests(reward, style, program):
    assert reward(program, "", ROWS[style]) == 0


def test_programs_own_tests_do_not_count(reward):
    program_tests = (
        f"def test_own(): assert False\n{CASE.replace('Halving', 'Own')}        assert False"
    )
    for style in "function", "unittest.main":
        assert reward(CORRECT + program_tests, "", ROWS[style]) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tests": "print('ready')"}, "an empty program passes"),
        ({"tests": CHECK}, "an empty program passes"),
        ({"tests": f"{CORRECT}assert halve(4) == 2"}, "an empty program passes"),
        ({"tests": TEST_CASE.replace("class", "@unittest.skip('')\nclass")}, "an empty program"),
        ({"tests": "try:\n    assert halve(4) == 2\nexcept Exception:\n    pass"}, "an empty"),
        ({"tests": "import pytest\ndef test_it():\n    pytest.skip()"}, "an empty program passes"),
        ({"tests": "print(halve(4) == 2)"}, "the row's tests pass whatever halve returns"),
        ({"test": "def check(f):\n    pass", "entry_point": "halve"}, "the row's tests pass"),
        ({"tests": "import pandas\nassert halve(4) == 2"}, "the row's tests import pandas"),
    ],
)
def test_unusable_row_is_rejected_with_its_location(reward, row, message):
    rows = [RewardedRow("a.jsonl, line 1", "", ROW), RewardedRow("a.jsonl, line 2", "", row)]
    with pytest.raises(UserError, match=re.escape(f"a.jsonl, line 2: {message}")):
        reward.check_rows(rows)


def run_extracted_program(*blocks):
    response = "\nOr:\n".join(f"```python\n{block}\n```" for block in blocks)
    namespace = {}
    exec(extract_program(response, read_suite(ROW)), namespace)
    return namespace


@pytest.mark.parametrize(
    "blocks",
    [
        (INCORRECT, CORRECT),
        (CORRECT, "print(halve(int(input())))", "def main():\n    print(halve(2))"),
        (CORRECT, "def halve(x):", "    return x / 2"),  # an explanation, line by line
        ("import operator", "TWO = 2", "def halve(x):\n    return operator.truediv(x, TWO)"),
        ("def halve(x):\n    return divide(x)", "def divide(x):\n    return x / 2"),
        ("import functools\n@functools.cache\ndef two(): return 2", "halve = lambda x: x / two()"),
        ("from operator import *", "from __future__ import annotations\n" + CORRECT),
    ],
)
def test_program_is_the_last_attempt_with_its_dependencies(blocks):
    assert run_extracted_program(*blocks)["halve"](4) == 2


@pytest.mark.parametrize(
    "template", ["{}```\nThis halves it.", "[PYTHON]\n{}[/PYTHON]", "[BEGIN]\n{}[DONE]"]
)
def test_program_without_an_opening_fence(template):
    assert extract_program(template.format(CORRECT), read_suite(ROW)) == CORRECT


def test_extraction_time_is_linear_in_the_block_count():
    response = f"```python\n{CORRECT}```\nWait.\n" * 5000
    with enforce_timeout(20):
        assert extract_program(response, read_suite(ROW)) == CORRECT


def test_earlier_attempts_are_ignored():
    assert run_extracted_program(CORRECT, INCORRECT)["halve"](4) == 4
    assert "other" not in run_extracted_program("def other(x): return x / 2", INCORRECT)
    with pytest.raises(SyntaxError):
        run_extracted_program(CORRECT, "def halve(x):\n    return (")
    with pytest.raises(ZeroDivisionError):
        run_extracted_program(CORRECT, f"1 / 0\n{INCORRECT}")
