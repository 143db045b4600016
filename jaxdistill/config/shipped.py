"""Finds the configs, example data and tiny models that come with the package.

A config stores their paths unresolved, so that a run does not depend on the package's location.
"""

from pathlib import Path

from jaxdistill.utils.files import resolve_path

_PACKAGE_DIR = Path(__file__).parents[1]
# A wheel has configs/ inside the package, and a checkout next to it.
_ROOT_DIR = _PACKAGE_DIR if (_PACKAGE_DIR / "configs").is_dir() else _PACKAGE_DIR.parent


def locate_input(name: str | Path) -> Path:
    """Resolve a path. One under `configs/` falls back to the package's copy if it is missing."""
    path = resolve_path(name)
    is_missing_config = path.parts[:1] == ("configs",) and not path.exists()
    return _ROOT_DIR / path if is_missing_config and (_ROOT_DIR / path).exists() else path


def find_config(name: str | Path, child: Path | None = None) -> Path:
    """Return the first of NAME, NAME.yaml and configs/NAME.yaml. `child` has it as its `base`."""
    path = (child.parent if child else Path()) / name
    if path.exists() and not path.is_dir():
        return path
    candidates = [Path(f"{path}.yaml"), locate_input(f"configs/{name}.yaml")]
    if Path(name).parts[:1] == ("configs",):
        candidates.append(locate_input(name))
    # Skip `child`, because a user's quickstart.yaml may contain `base: quickstart`.
    found = (file for file in candidates if file.is_file())
    return next((file for file in found if not (child and file.samefile(child))), path)
