"""A model's config.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import read_file

_MOST_BYTES = 16 << 20


class UnknownModel(Exception):
    """Its message says what is not known."""


class Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def size(self, *keys: str, default: int | None = None) -> int:
        """The value of the first key that has one."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                if type(value) is not int or not 0 <= value < 2**31 or (not value and default is None):
                    raise UnknownModel(f"its {key} is {value!r}, which is no size")
                return value
        if default is None:
            raise UnknownModel(f"its config has no {keys[0]}")
        return default

    def text(self, *keys: str) -> str:
        return next((str(value).lower() for key in keys if (value := self.values.get(key))), "")

    def items(self, key: str) -> list[Any]:
        return value if isinstance(value := self.values.get(key), list) else []

    def section(self, key: str) -> "Config":
        return Config(value if isinstance(value := self.values.get(key), dict) else {})


def read_config(path: Path) -> dict[str, Any]:
    """The file, or the model's folder."""
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise InputError(f"--model {file} does not exist: give the model's config.json, or its folder")
    if file.stat().st_size > _MOST_BYTES:
        raise InputError(f"--model {file} is over {_MOST_BYTES >> 20} MiB: give the model's config.json")
    content = read_file(file)
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--model {file} is not JSON ({error}): give the model's config.json") from None
    if not isinstance(config, dict):
        raise InputError(f"--model {file} is not a model's config.json")
    return config
