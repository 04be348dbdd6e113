"""Loads a config object, a mapping or a path as a mapping."""

import json
import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable


@runtime_checkable
class ConfigObject(Protocol):
    """What is needed of a transformers config."""

    def to_dict(self) -> dict[str, Any]: ...


ConfigSource: TypeAlias = ConfigObject | Mapping[str, Any] | str | os.PathLike[str]

# Far above any model's config, and low enough that a wrong argument, such as the weights, fails at once.
MAX_FILE_BYTES = 2**26
MAX_DEPTH = 64
MAX_VALUES = 2**21
_TOO_DEEP = f"config must be nested at most {MAX_DEPTH} deep, but it goes deeper or contains itself"


def load(config: ConfigSource) -> Mapping[str, Any]:
    try:
        values = _as_mapping(config)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_extent(values)
    return values


def _check_extent(values: Mapping[str, Any]) -> None:
    """Bound the whole config once, so that no walk, comparison or message that follows can run away."""
    level: list[Any] = [values]
    total = 0
    for _ in range(MAX_DEPTH):
        total += sum(map(len, level))
        if total > MAX_VALUES:
            raise ValueError(f"config must have at most {MAX_VALUES} values, but it has more or contains itself")
        children = chain.from_iterable(item.values() if isinstance(item, Mapping) else item for item in level)
        level = [child for child in children if isinstance(child, list | tuple | Mapping)]
        if not level:
            return
    raise ValueError(_TOO_DEEP)


def _as_mapping(config: ConfigSource) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return _read_file(Path(config).expanduser())
    if isinstance(config, Mapping):
        return config
    if isinstance(config, ConfigObject) and not isinstance(config, type):
        return _with_mapped_names(config, config.to_dict())
    raise TypeError(
        f"config must be a transformers config, a dict or the path of a config.json, got {type(config).__name__}"
    )


def _with_mapped_names(config: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` plus the aliases in the `attribute_map` of the object and of each config nested in it."""
    names = getattr(config, "attribute_map", None) or {}
    # A block list under the name layer_types has other entries than the layer types that callers pass.
    result = {name: values[stored] for name, stored in names.items() if stored in values and name != "layer_types"}
    for key, value in values.items():
        child = getattr(config, "__dict__", {}).get(key)
        is_config = isinstance(value, Mapping) and isinstance(child, ConfigObject)
        result[key] = _with_mapped_names(child, value) if is_config else value
    return result


def _read_file(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            f"config must be a config.json or its folder, but {path} does not exist. "
            "For a model on the Hub, download that file, or pass transformers.AutoConfig.from_pretrained(name)."
        )
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is not a config.json: it is larger than {MAX_FILE_BYTES // 2**20} MiB")
    try:
        # Given bytes, json detects UTF-8, UTF-16 and a byte-order mark by itself.
        values = json.loads(content, object_pairs_hook=_without_repeats)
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
