"""Private cache directories and atomic writes."""

import errno
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxdistill.cli import command
from jaxdistill.config import Config
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.run_directory import RunDirectory, RunRecord
from jaxdistill.utils import files
from jaxdistill.utils.errors import UserError
from tests.processes import start_processes

requires_permission_checks = pytest.mark.skipif(
    os.geteuid() == 0, reason="root bypasses permission checks"
)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    cache_home = tmp_path / "cache-home"
    cache_home.mkdir()
    cache_home.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    return cache_home


@pytest.mark.parametrize("exists", [False, True])
def test_cache_directory_is_private_and_its_parent_is_unchanged(cache_home, exists):
    directory = files.get_cache_directory() / "tokens"
    if exists:
        directory.mkdir(parents=True)
        directory.chmod(0o755)
        directory.parent.chmod(0o775)
    files.create_private_directory(directory, "XDG_CACHE_HOME")
    assert list(map(get_mode, [directory, directory.parent, cache_home])) == [0o700, 0o700, 0o755]
    assert not list(directory.iterdir())


@requires_permission_checks
@pytest.mark.parametrize("read_only", ["", "jaxdistill", "jaxdistill/tokens"])
def test_read_only_cache_directory_error_names_path_and_setting(cache_home, read_only):
    (cache_home / read_only).mkdir(parents=True, exist_ok=True)
    (cache_home / read_only).chmod(0o555)
    directory = files.get_cache_directory() / "tokens"
    with pytest.raises(UserError, match=f"{directory}: Permission denied. Set XDG_CACHE_HOME"):
        files.create_private_directory(directory, "XDG_CACHE_HOME")


def test_cache_directory_under_a_file_error_names_path_and_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"file/states: Not a directory. Set teacher\.cache_dir"):
        files.create_private_directory(tmp_path / "file/states", "teacher.cache_dir")


@pytest.fixture
def isolated_environment(monkeypatch, cache_home):
    environment = {"XDG_CACHE_HOME": str(cache_home)}
    monkeypatch.setattr(os, "environ", environment)
    return environment


def test_default_compilation_cache_is_private(isolated_environment):
    command._configure_compilation_cache()
    directory = files.caches.get_compilation_cache_directory()
    assert isolated_environment["JAX_COMPILATION_CACHE_DIR"] == str(directory)
    assert get_mode(directory) == get_mode(files.get_cache_directory()) == 0o700


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_unusable_compilation_cache_is_reported_and_disabled(
    isolated_environment, tmp_path, capsys, variable
):
    (tmp_path / "file").touch()
    isolated_environment[variable] = str(tmp_path / "file/cache")
    command._configure_compilation_cache()
    [message] = capsys.readouterr().err.splitlines()
    assert f"{tmp_path}/file/cache" in message and f"Set {variable} " in message
    assert isolated_environment["JAX_COMPILATION_CACHE_DIR"] == ""


def test_read_only_compilation_cache_keeps_its_mode_and_is_still_read(
    isolated_environment, cache_home, monkeypatch, capsys
):
    def raise_read_only_error(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only_error)
    isolated_environment["JAX_COMPILATION_CACHE_DIR"] = str(cache_home)
    command._configure_compilation_cache()
    assert f"{cache_home}: Read-only file system" in capsys.readouterr().err
    assert isolated_environment["JAX_COMPILATION_CACHE_DIR"] == str(cache_home)
    assert isolated_environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] == "inf"
    assert get_mode(cache_home) == 0o755


BLOCKED_WRITER = """
import pathlib, signal, sys
from jaxdistill.utils import files
with files.write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("incomplete")
    print("writing", flush=True)
    signal.pause()
"""


def test_partial_directory_is_removed_only_after_its_process_dies(tmp_path):
    with start_processes("-c", BLOCKED_WRITER) as start:
        writer = start(tmp_path / "model")
        assert writer.stdout.readline() == "writing\n"
        files.write_text(tmp_path / "other", "complete")
        assert [path.read_text() for path in tmp_path.glob(".partial-*/model")] == ["incomplete"]
        writer.kill()
        writer.wait()
    files.write_text(tmp_path / "model", "complete")
    assert sorted(os.listdir(tmp_path)) == ["model", "other"]


def test_resuming_a_run_removes_a_killed_export_but_not_a_running_one(tmp_path):
    config = Config(output_dir=str(tmp_path), student={"model": "a"}, data={"train": "a.jsonl"})
    record = RunRecord(config=config, resolved_inputs=ResolvedInputs(), fingerprints={})
    with start_processes("-c", BLOCKED_WRITER) as start:
        exporter = start(tmp_path / "model-2")
        assert exporter.stdout.readline() == "writing\n"
        with RunDirectory(tmp_path).acquire_lock(record):
            assert len(list(tmp_path.glob(".partial-*/model-2"))) == 1
        exporter.kill()
        exporter.wait()
    with RunDirectory(tmp_path).acquire_lock(record):
        assert list(tmp_path.glob(".partial-*")) == []


@pytest.mark.parametrize(
    ("name", "entries", "is_old", "is_removed"),
    [
        (".partial-k3x_9abc", ["model"], False, True),
        (".partial-k3x_9abc@another-host", ["model"], True, True),
        (".partial-k3x_9abc@another-host", ["model"], False, False),
        (".partial-datasets", ["first", "second"], True, False),
        (".partial-dir", ["model"], True, False),
    ],
    ids=["version 0.1", "idle on another host", "active on another host", "the user's", "rsync's"],
)
def test_unlocked_partial_directory_removal(tmp_path, name, entries, is_old, is_removed):
    directory = tmp_path / name
    for entry in entries:
        (directory / entry).mkdir(parents=True)
    for path in [directory, *directory.iterdir()] if is_old else []:
        os.utime(path, (0, 0))
    files.write_text(tmp_path / "result", "complete")
    assert directory.exists() != is_removed


def test_concurrent_writes_to_one_directory_all_succeed(tmp_path):
    names = [f"{index:03}" for index in range(300)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda name: files.write_text(tmp_path / name, name), names))
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == names
