"""The package outside its checkout: shipped configs by name, and the wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.build import build_wheel

from jaxdistill.config import load_config
from jaxdistill.config.shipped import locate_input
from jaxdistill.recipes.reading import load_recipe
from jaxdistill.utils.errors import UserError
from tests.builders import make_offline_environment

CHECKOUT = Path.cwd()
QUESTIONS = Path("configs/examples/questions.jsonl")


@pytest.fixture
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_shipped_configs_and_recipes_are_found_by_name_and_as_bases(empty_working_directory):
    expected = load_config(CHECKOUT / "configs/quickstart.yaml")
    Path("quickstart").mkdir()  # such as an output_dir
    assert load_config("quickstart") == load_config("configs/quickstart.yaml") == expected
    assert expected.data.train[0].path == str(QUESTIONS)  # independent of the package's location
    assert load_recipe("paper/table2") == load_recipe(CHECKOUT / "configs/paper/table2.yaml")
    Path("mine.yaml").write_text("output_dir: out\nstages: {a: {command: train, base: quickstart}}")
    assert load_recipe("mine").trials[0].build_config().data == expected.data
    with pytest.raises(UserError, match=r"tiny\.yaml: No such file"):
        load_config("tiny.yaml")


def test_local_files_take_precedence_over_shipped_files(empty_working_directory):
    Path("quickstart.yaml").write_text("base: quickstart\nseed: 7")
    config = load_config("quickstart")
    assert (config.seed, config.output_dir) == (7, "runs/quickstart")
    assert locate_input(QUESTIONS) == CHECKOUT / QUESTIONS
    QUESTIONS.parent.mkdir(parents=True)
    QUESTIONS.touch()
    assert locate_input(QUESTIONS) == QUESTIONS
    assert locate_input("README.md") == Path("README.md")


def test_a_wheel_contains_all_inputs_of_a_shipped_config(tmp_path):
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert (site / "jaxdistill/reporting/templates/page.html").exists()
    assert not (site / "configs").exists()
    # Make the wheel's rows differ from the checkout's, to detect which file is read.
    shutil.copy(site / "jaxdistill/configs/examples/math.jsonl", site / "jaxdistill" / QUESTIONS)
    row_count = len((site / "jaxdistill" / QUESTIONS).read_text().splitlines())
    environment = make_offline_environment(tmp_path) | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "jaxdistill", "plan", "tiny", "data.eval_share=null"]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert f"{row_count} kept" in process.stdout, process.stderr
