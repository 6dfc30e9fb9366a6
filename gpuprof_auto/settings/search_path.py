"""The entry in PYTHONPATH that starts gpuprof in a Python process."""

import os
from pathlib import Path


def bootstrap_folder() -> Path:
    """Inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "bootstrap" if (package / "bootstrap").is_dir() else package.parent / "sitecustomize"


def with_bootstrap(search_path: str) -> str:
    ours = str(bootstrap_folder())
    others = [entry for entry in search_path.split(os.pathsep) if entry != ours] if search_path else []
    return os.pathsep.join([ours, *others])
