"""The commands as subprocesses: their output and their signal handling."""

import os
import re
import shutil
import signal
import time

import chex
import pytest
import safetensors.numpy

from jaxdistill.config.keys import list_fields
from jaxdistill.utils.files import read_lines
from tests.builders import (
    drop_timings,
    list_saved_steps,
    make_echo_rows,
    read_jsonl,
    read_weights,
    write_jsonl,
)
from tests.processes import finish, start_processes

STEPS = 120


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with start_processes(XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))) as start:
        yield start


def send_signal_when(process, condition, signal_number, close_stdout=False):
    """Send the signal once `condition` is true, pausing the process so that it remains true."""
    deadline = time.monotonic() + 300
    while process.poll() is None and time.monotonic() < deadline:
        if condition():
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if is_satisfied := condition():
                process.send_signal(signal_number)
                if close_stdout:
                    process.stdout.close()
            process.send_signal(signal.SIGCONT)
            if is_satisfied:
                return
        time.sleep(0.002)
    pytest.fail(f"the condition did not become true:\n{finish(process)}")


@pytest.fixture(scope="module")
def train(start, fixture_directory):
    settings = f"train={{steps: {STEPS}, eval_every: 25}}", "checkpoint.every=15"
    return lambda run_dir: start(
        "-m",
        "jaxdistill.train",
        fixture_directory / "config.yaml",
        f"output_dir={run_dir}",
        *settings,
    )


@pytest.mark.slow
def test_a_run_resumed_after_kills_and_signals_equals_an_uninterrupted_run_bit_for_bit(
    train, tmp_path
):
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    finish(train(uninterrupted))

    def get_logged_step():
        return max((line["step"] for line in read_lines(interrupted / "metrics.jsonl")), default=0)

    def has_partial_checkpoint():
        return any(interrupted.glob("checkpoints/*tmp*/*/*"))

    def is_past_checkpoint():
        return (
            get_logged_step() > max(list_saved_steps(interrupted), default=STEPS)
            if get_logged_step()
            else False
        )

    send_signal_when(process := train(interrupted), is_past_checkpoint, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert is_past_checkpoint()

    step = get_logged_step()
    send_signal_when(
        process := train(interrupted),
        lambda: get_logged_step() > step and has_partial_checkpoint(),
        signal.SIGKILL,
    )
    finish(process, -signal.SIGKILL)
    assert has_partial_checkpoint()

    step = get_logged_step()
    send_signal_when(
        process := train(interrupted), lambda: get_logged_step() > step, signal.SIGTERM
    )
    output = finish(process, 143)
    assert f"Stopping at step {get_logged_step()}" in output
    assert list_saved_steps(interrupted)[-1] == get_logged_step()

    # Ctrl-C on `train | tee log` also terminates the reader of the pipe.
    step = get_logged_step()
    send_signal_when(
        process := train(interrupted),
        lambda: get_logged_step() > step,
        signal.SIGINT,
        close_stdout=True,
    )
    assert process.wait(timeout=300) == 130
    assert list_saved_steps(interrupted)[-1] == get_logged_step() < STEPS

    assert f"Resuming after step {get_logged_step()} " in finish(train(interrupted))
    logs = [drop_timings(read_lines(run / "metrics.jsonl")) for run in (interrupted, uninterrupted)]
    assert logs[0] == logs[1]
    chex.assert_trees_all_equal(
        read_weights(interrupted / "model"), read_weights(uninterrupted / "model")
    )
    assert not has_partial_checkpoint()


def test_the_tiny_config_trains_with_no_network_and_exports(start, tmp_path):
    command = "-m", "jaxdistill", "train", "configs/tiny.yaml", f"output_dir={tmp_path}"
    output = finish(start(*command, JAX_DISABLE_MOST_OPTIMIZATIONS="0"))  # as users run it
    assert "213 kept (0 truncated), 0 dropped" in output
    assert "assistant:[[Helsinki is in Finland.</s>]]" in output
    assert re.search(r"step 100/200  loss [\d.]+  [\d,]+ tokens/s  0:00:\d\d left", output)
    before, after = re.search(r"\nKL to teacher +([\d.]+) +([\d.]+)", output).groups()
    assert float(after) < float(before) / 2
    assert output.endswith(f"is in {tmp_path}/model\n")
    assert "\x1b" not in output

    assert f"{tmp_path}/model-200" in finish(start("-m", "jaxdistill.export", tmp_path))
    chex.assert_trees_all_equal(*(read_weights(tmp_path / name) for name in ("model", "model-200")))


def test_sigterm_does_not_wait_for_a_long_rollout(start, fixture_directory, tmp_path):
    model = shutil.copytree(fixture_directory / "rollout_model", tmp_path / "never_stops")
    weights = read_weights(model)
    weights["model.embed_tokens.weight"][[0, 2], 0] = -1000  # suppresses the stop tokens
    safetensors.numpy.save_file(weights, model / "model.safetensors")
    settings = f"student.model={model}", "objective.name=mopd", "data.max_length=200000"
    rollout = "rollout={max_new_tokens: 100000}"  # hours of decoding
    run = fixture_directory / "config.yaml", f"output_dir={tmp_path}/run", "data.eval=null"
    process = start("-m", "jaxdistill.train", *run, *settings, rollout, "train.saved_samples=0")
    log = tmp_path / "run/metrics.jsonl"  # created just before the first rollout
    send_signal_when(
        process, lambda: log.exists() and time.time() > log.stat().st_mtime + 6, signal.SIGTERM
    )
    assert "Stopping at step 0" in finish(process, 143)


def test_a_killed_generation_resumes_without_missing_or_duplicate_rows(
    start, fixture_directory, tmp_path
):
    prompts, output = (
        write_jsonl(tmp_path / "in.jsonl", make_echo_rows(300)),
        tmp_path / "out.jsonl",
    )
    command = (
        "-m",
        "jaxdistill.generate",
        fixture_directory / "rollout_model",
        "--max-new-tokens=32",
        "--samples=2",
    )
    command += f"--prompts={prompts}", f"--output={output}"
    process = start(*command)
    send_signal_when(process, lambda: output.exists() and output.stat().st_size, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    saved_lines = read_jsonl(output)
    assert 0 < len(saved_lines) < 600
    assert f"has {len(saved_lines):,} of 600 completions" in finish(start(*command))
    lines = read_jsonl(output)
    assert lines[: len(saved_lines)] == saved_lines
    expected_prompts = [row["prompt"] for row in read_jsonl(prompts) for _ in range(2)]
    assert [line["messages"][0]["content"] for line in lines] == expected_prompts


def test_help_lists_every_key_without_importing_jax(start):
    output = finish(start("-X", "importtime", "-m", "jaxdistill.train", "--help"))
    assert all(f"  {key} = " in output for key, _ in list_fields())
    assert "train.batch_size = 16" in output
    assert not re.search(r"\| +jax$", output, re.MULTILINE)


def test_a_config_error_prints_one_line(start):
    output = finish(start("-m", "jaxdistill.train", "configs/tiny.yaml", "sed=1"), status=1)
    assert output == "error: sed: no such key; did you mean seed?\n"
