import subprocess
import sys
from pathlib import Path


def test_each_group_of_modules_imports_only_from_those_below_it():
    linter = Path(sys.executable).with_name("lint-imports")
    result = subprocess.run([linter, "--no-cache"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
