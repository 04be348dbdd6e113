"""Turns whatever the caller has, an object, a mapping or a path, into a mapping."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable


@runtime_checkable
class ConfigObject(Protocol):
    """What is needed of a transformers config."""

    def to_dict(self) -> dict[str, Any]: ...


ConfigSource: TypeAlias = ConfigObject | Mapping[str, Any] | str | os.PathLike[str]


def load(config: ConfigSource) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return _read_file(Path(config).expanduser())
    if isinstance(config, Mapping):
        return config
    if isinstance(config, ConfigObject) and not isinstance(config, type):
        return config.to_dict()
    raise TypeError(
        f"config must be a transformers config, a dict or the path of a config.json, got {type(config).__name__}"
    )


def _read_file(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            f"config must be a config.json or its folder, but {path} does not exist. "
            "For a model on the Hub, pass transformers.AutoConfig.from_pretrained(name)."
        )
    try:
        # Given bytes, json detects UTF-8, UTF-16 and a byte-order mark by itself.
        values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid config.json: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(values).__name__}")
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that was pasted in twice, where json would keep the last silently. A null yields to a value."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.get(key) is None:
            values[key] = value
        elif value is not None and value != values[key]:
            raise ValueError(f"{key} appears twice, as {values[key]!r} and as {value!r}")
    return values
