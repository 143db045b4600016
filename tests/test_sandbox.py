"""The sandbox, code reward and shipped tools. Resource use is bounded even if a limit fails."""

import concurrent.futures
import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

from jaxdistill import sandbox
from jaxdistill.config.schema import RewardConfig
from jaxdistill.models.spec import ModelSpec
from jaxdistill.rewards import Reward
from jaxdistill.rewards.code.suites import read_suite
from jaxdistill.sandbox import Limits, run
from jaxdistill.tools.shipped import calculator, python
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.timeout import ExecutionTimeout, enforce_timeout
from tests.builders import write_jsonl

requires_sandbox = pytest.mark.usefixtures("working_sandbox")


def run_unsandboxed(source, **settings):
    """Return the program's output without a sandbox, as a control."""
    command = [sys.executable, "-S", "-c", source]
    return subprocess.run(command, capture_output=True, text=True, check=True, **settings).stdout


def assert_fails(source, error, limits=Limits()):  # noqa: B008
    ending, output = run(source, limits)
    assert ending == "error"
    assert error in output.splitlines()[-1]


@requires_sandbox
def test_a_program_has_the_standard_library_and_a_private_temporary_directory():
    imports = "import asyncio, ctypes, decimal, hashlib, zlib; asyncio.run(asyncio.sleep(0))\n"
    assert run(imports + "open('a', 'w').write('é'); print(open('a').read())") == ("ok", "é\n")
    assert_fails("open('a')", "FileNotFoundError")
    assert_fails("input()", "EOFError")
    assert run("print(hash('a'))") == run("print(hash('a'))")


INFINITE_LOOP = """
import os, signal, time
for number in signal.SIGTERM, signal.SIGINT, signal.SIGALRM:
    signal.signal(number, signal.SIG_IGN)
os.setsid(), os.close(1), os.close(2)
end = time.time() + 20
while time.time() < end:
    pass
"""
MARKED_LIMITS = Limits(memory_mib=100_000 + os.getpid())  # identifies its processes by command line


def count_marked_processes():
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            count += f"\0{MARKED_LIMITS.memory_mib}\0".encode() in path.read_bytes()
    return count


def wait_until(condition):
    deadline = time.monotonic() + 8
    while not (is_satisfied := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_satisfied


@requires_sandbox
@pytest.mark.parametrize("seconds", [0.001, 0.01, 0.5])  # the first two expire during bwrap's setup
def test_an_infinite_loop_is_killed(seconds):
    start_time = time.monotonic()
    assert run(INFINITE_LOOP, MARKED_LIMITS._replace(seconds=seconds)).ending == "time"
    assert seconds <= time.monotonic() - start_time < seconds + 5
    assert wait_until(lambda: not count_marked_processes())


@requires_sandbox
def test_a_program_dies_when_its_caller_is_interrupted():
    with pytest.raises(ExecutionTimeout), enforce_timeout(0.5):
        run(INFINITE_LOOP, MARKED_LIMITS)
    assert wait_until(lambda: not count_marked_processes())


@requires_sandbox
def test_a_program_dies_when_its_caller_is_killed():
    source = f"from jaxdistill.sandbox import *; run({INFINITE_LOOP!r}, {MARKED_LIMITS!r})"
    with subprocess.Popen([sys.executable, "-c", source], cwd=Path(__file__).parents[1]) as caller:
        assert wait_until(lambda: count_marked_processes() == 3)  # bwrap, its child, and Python
        time.sleep(0.5)
        caller.kill()
    assert wait_until(lambda: not count_marked_processes())


@requires_sandbox
def test_the_memory_limit_is_enforced_and_cannot_be_raised():
    allocation, small_limits = "print(len(b'x' * 200_000_000))", Limits(memory_mib=128)
    assert run_unsandboxed(allocation) == run(allocation).output == "200000000\n"
    assert_fails(allocation, "MemoryError", small_limits)
    assert_fails(
        "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", "not allowed", small_limits
    )


@requires_sandbox
@pytest.mark.parametrize(
    ("start", "error"),
    [
        ("os.wait() if os.fork() else os._exit(0)", "PermissionError"),
        ("subprocess.run([sys.executable, '-S', '-c', ''])", "PermissionError"),
        ("threading.Thread().start()", "can't start new thread"),
    ],
)
def test_creating_processes_or_threads_fails(start, error):
    source = f"import os, subprocess, sys, threading\nfor _ in range(5): {start}\nprint('done')"
    assert run_unsandboxed(source) == "done\n"
    assert_fails(source, error)


@requires_sandbox
def test_seccomp_filter_blocks_memfd_create(monkeypatch):
    # Through libc: a Python built against glibc older than 2.27 has no os.memfd_create.
    source = (
        "import ctypes, errno\n"
        "descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b'uncounted', 0)\n"
        "print('created' if descriptor >= 0 else errno.errorcode[ctypes.get_errno()])"
    )
    assert run_unsandboxed(source) == "created\n"
    assert run(source) == ("ok", "EPERM\n")
    monkeypatch.delitem(sandbox._FORBIDDEN_CALLS, "memfd_create")
    assert run(source) == ("ok", "created\n")


@requires_sandbox
@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_truncated_at_the_limit(stream):
    source = f"import sys\nfor _ in range(3000): sys.{stream}.write('x' * 1000)"
    assert run(source) == ("output", "x" * 2**20)
    assert run(source, Limits(output_bytes=3_000_000)) == ("ok", "x" * 3_000_000)


@requires_sandbox
def test_only_the_temporary_directory_is_writable_and_its_size_is_limited():
    source = "for name in 'abcde': open(name, 'wb').write(bytes(4 << 20))"
    assert run(source, Limits(files_mib=32)).ending == "ok"
    assert_fails(source, "No space left")
    assert_fails("open('/a', 'w')", "Read-only")
    assert_fails("import os; open(os.__file__, 'r+')", "Read-only")


@requires_sandbox
def test_the_users_files_and_packages_are_hidden(tmp_path):
    (secret := tmp_path / "secret").write_text("hidden")
    for path in secret, __file__, pytest.__file__:
        read = f"print(open({str(path)!r}).read())"
        assert run_unsandboxed(read).strip()
        assert_fails(read, "FileNotFoundError")
    listing = "import glob; print(*glob.glob('/*'), *glob.glob('/python/*/*/site-packages/*'))"
    assert set(run(listing).output.split()) <= {"/python", "/tmp", "/lib", "/lib64"}


@requires_sandbox
def test_the_environment_is_hidden(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hidden")
    source = "import os; print(*sorted(os.environ))"
    assert "MY_TOKEN" in run_unsandboxed(source)
    assert run(source).output == "LD_LIBRARY_PATH PWD PYTHONHASHSEED PYTHONHOME\n"


@requires_sandbox
def test_seccomp_and_the_network_namespace_each_block_a_loopback_connection(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        source = f"import socket; socket.socket().connect({server.getsockname()})"
        assert_fails(source, "PermissionError")
        monkeypatch.delitem(sandbox._FORBIDDEN_CALLS, "socket")
        assert_fails(source, "ConnectionRefusedError")
        with pytest.raises(BlockingIOError):
            server.accept()
        run_unsandboxed(source)
        server.accept()[0].close()


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms raise a different error")
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "bwrap is not on the PATH"),
        ("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1", "No permissions"),
        ("#!/bin/sh\nexit 0", "did not start"),
        ("no program", "Exec format error"),
    ],
)
def test_a_run_without_a_sandbox_fails_before_it_resolves_a_model(
    script, reason, configure, tmp_path, monkeypatch
):
    (directory := tmp_path / "bin").mkdir()
    (directory / "ldd").symlink_to(shutil.which("ldd"))
    if script:
        (directory / "bwrap").write_text(script)
        (directory / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setattr(ModelSpec, "resolve", lambda *_: pytest.fail("it looked for a model"))
    with pytest.raises(UserError, match=f"^reward: .*{reason}.*apt.*conda-forge.*user namespaces"):
        train(configure("objective.name=mopd", "reward.name=code"))
    with pytest.raises(UserError, match=reason):
        python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def score_completion(completion, row, **settings):
    return Reward(RewardConfig(name="code", **settings))(completion, "", row)


CORRECT, INCORRECT = "def double(x):\n    return 2 * x\n", "def double(x):\n    return x\n"
ASSERT_ROW = {"tests": "assert double(2) == 4"}
HUMANEVAL_ROW = {
    "prompt": 'TWO = 2\n\ndef double(x):\n    """Twice x."""\n',
    "test": "def check(candidate):\n    assert candidate(2) == 4\n",
    "entry_point": "double",
}


@requires_sandbox
@pytest.mark.parametrize(
    "row",
    [
        ASSERT_ROW,
        {"tests": ["assert double(0) == 0", "assert double(2) == 4"], "test_list": None},
        {"tests": "if __name__ == '__main__':\n    assert double(2) == 4"},
        {"test_list": ["assert math.isclose(double(2), 4)"], "test_imports": ["import math"]},
        {"test_list": ["assert four == 4"], "test_setup_code": "four = double(2)"},
        HUMANEVAL_ROW,
        HUMANEVAL_ROW | {"prompt": "Write double(x), please."},
    ],
)
def test_the_code_reward_reads_each_row_format(row):
    assert (score_completion(CORRECT, row), score_completion(INCORRECT, row)) == (1, 0)


@requires_sandbox
@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (f"```python\n{INCORRECT}```\nNo:\n```python\n{CORRECT}```\nIt prints:\n```\n4\n```", 1),
        (f"```python\n{CORRECT}```\n```py\n{INCORRECT}```", 0),
        (f"Here:\n```\n{CORRECT}```\n```sh\nls\n```", 1),
        (f"Cut short:\n```Python\n{CORRECT}", 1),
        ("1. Write:\n   ```python\n   def double(x):\n       return 2 * x\n   ```", 1),
        ("    return TWO * x\n", 1),
        ("def double(x):\n    return TWO * x\n", 1),
        (f"from __future__ import annotations\n{CORRECT}print('no newline', end='')", 1),
        (f"{CORRECT}if __name__ == '__main__':\n    double(input())", 1),
        ("", 0),
        ("No idea \0 \ud800 {}", 0),
        (f"{INCORRECT}import sys; sys.exit(0)", 0),
        (f"{INCORRECT}import os; print('passed'); os._exit(0)", 0),
        ("def double(x):\n    exit()", 0),
        (f"{INCORRECT}import atexit, os; atexit.register(os._exit, 0)", 0),
        (f"{INCORRECT}import builtins; builtins.exec = print", 0),
        (r"import os, re; os.write(1, re.findall(rb'\w{32}', os.pread(0, 9999, 0))[0]); exit()", 0),
        (f"{CORRECT}print('x' * 2_000_000)", 0),
    ],
)
def test_the_code_reward_finds_the_code_and_only_the_tests_can_pass_it(completion, expected):
    assert score_completion(completion, HUMANEVAL_ROW) == expected


@requires_sandbox
@pytest.mark.parametrize(
    "completion",
    [
        "```python\n{code}```\nUse it so:\n```python\ndouble = double(3)\n```",
        "```python\n{code}```\n```python\nfrom my_module import double\n```",
        "```\n{code}```\nIt prints:\n```\n4\n```",
        "```python\nimport math\n```\n```python\n{code}```\n```py\ndef show(): pass\n```",
        "```python\ndef one(): return 1\n```\n```python\none()\n{code}```",
        "```python\n{code}print(double(int(input())))\n```",
        "```python\n{code}assert double(3) == 7\n```",
        "<think>\n```python\n{other}No.</think>```python\n{code}```",
        "```python\n{other}```\n</think>\n\n{code}",
        "Here is `double`: ```python\n{code}``` That is all.",
        "````python\n{code}````",
    ],
)
def test_only_the_solution_in_a_chat_completion_is_scored(completion):
    correct, incorrect = (
        completion.format(code=CORRECT, other=INCORRECT),
        completion.format(code=INCORRECT, other=CORRECT),
    )
    assert (score_completion(correct, ASSERT_ROW), score_completion(incorrect, ASSERT_ROW)) == (
        1,
        0,
    )
    assert (
        CORRECT in Reward(RewardConfig(name="code")).grade(correct, "", ASSERT_ROW).extracted_answer
    )


def test_reading_problems_on_several_threads_leaves_warnings_on():
    filters, row = list(warnings.filters), {"tests": ["assert double(2) == 4"] * 1000}
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(read_suite, [row] * 64))
    assert warnings.filters == filters


@requires_sandbox
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Write it.", "tests": []}, "finds no tests; a row needs tests, or test_list"),
        ({"test": HUMANEVAL_ROW["test"]}, "an empty program passes"),
        (HUMANEVAL_ROW | {"test": "assert True"}, "an empty program passes"),
        ({"tests": [{"input": "2"}]}, "must hold Python"),
        ({"tests": "assert ("}, "not valid Python"),
        ({"test_list": '["assert double(2) == 4"]'}, "an empty program passes"),
        ({"tests": "import unittest\nunittest.main()"}, "an empty program passes"),
    ],
)
def test_a_row_without_usable_tests_is_an_error(row, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        score_completion(CORRECT, row)


@requires_sandbox
def test_the_code_reward_takes_its_limits_from_the_config_and_works_on_any_thread():
    assert score_completion(INFINITE_LOOP, ASSERT_ROW, timeout_seconds=0.3) is None
    allocation = f"b'x' * 200_000_000\n{CORRECT}"
    assert score_completion(allocation, ASSERT_ROW, options={"memory_mib": 128}) == 0
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(score_completion, allocation, ASSERT_ROW).result() == 1
    for name, value in ("memory", 1), ("memory_mib", "1G"):
        with pytest.raises(UserError, match=f"options.{name}: "):
            score_completion(CORRECT, ASSERT_ROW, options={name: value})


@requires_sandbox
def test_a_run_logs_the_code_reward(configure, fixture_directory, tmp_path):
    rows = [{"prompt": f"cat {number}"} | ASSERT_ROW for number in range(2)]
    config = configure(
        f"student.model={fixture_directory}/rollout_model",
        f"data={{train: {write_jsonl(tmp_path / 'code.jsonl', rows)}, eval: null}}",
        "objective.name=mopd",
        "reward.name=code",
        "rollout={max_new_tokens: 4, samples_per_prompt: 2}",
        "train={steps: 1, batch_size: 2}",
    )
    (line,) = train(config).metrics
    assert (line["reward"], line["reward_timeouts"]) == (0, 0)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        (" (2 + 3) * -4", "-20"),
        ("7 // 2 + 7 % 2 + 6 / 3", "6"),
        ("0.1 + 0.2", "0.3"),
        ("1 + 2^100", str(1 + 2**100)),
        ("2 ** -1", "0.5"),
    ],
)
def test_the_calculator_evaluates_arithmetic(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("9 ** 9 ** 7", "at most 1000 digits"),
        ("10 ** 999 * 10 ** 999", "at most 1000 digits"),
        ("1e308 * 10", "at most 1000 digits"),
        ("1+" * 1000 + "1", "at most 1000 characters"),
        ("(-1) ** 0.5", "not a real number"),
        ("1 << 99", "not arithmetic"),
        ("'a' * 9", "not arithmetic"),
        ("__import__('os')", "not arithmetic"),
    ],
)
def test_the_calculator_rejects_invalid_expressions_quickly(expression, cause):
    with enforce_timeout(1), pytest.raises(ValueError, match=cause):
        calculator(expression)


@requires_sandbox
def test_the_python_tool_returns_the_output_or_the_error(monkeypatch):
    assert python("print(6 * 7)") == "42"
    assert python("6 * 7") == "The program printed nothing."
    failure = python("print('x' * 9000)\n1 / 0")
    assert re.fullmatch(r"x+\n\[\.\.\.\]\nx+\nTraceback.*line 2.*by zero\n.*failed.", failure, re.S)
    assert len(failure) < 2100
    assert python("print('x' * 2_000_000)").endswith("printed too much.")
    monkeypatch.setattr("jaxdistill.tools.shipped._LIMITS", Limits(seconds=0.3))
    assert python(INFINITE_LOOP) == "The program was stopped after 0.3 seconds."


@pytest.mark.parametrize(("tool", "argument"), [(calculator, "expression"), (python, "code")])
def test_a_chat_template_can_describe_the_tools(tool, argument):
    parameters = get_json_schema(tool)["function"]["parameters"]
    assert parameters["required"] == [argument]
    assert parameters["properties"][argument]["type"] == "string"
