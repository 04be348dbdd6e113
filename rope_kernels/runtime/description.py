"""Writes what a compiled graph is to call as text that means the same in every process: no address and no counter."""

import dataclasses
import json
import pkgutil
import sys
import uuid
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

_local_names: "WeakKeyDictionary[Any, str]" = WeakKeyDictionary()


def describe(value: object) -> str:
    """For plain values, tuples, mappings, dtypes and dataclasses, nested in any way."""
    return json.dumps(value, default=_encoded, separators=(",", ":"))


def restore(description: str) -> Any:
    """The value that was described, with tuples for its sequences."""
    return _decoded(json.loads(description))


def name_of(definition: Any) -> str:
    """What `resolve` takes for a class or a function. One that no import reaches gets a name that no other has."""
    name, found = f"{definition.__module__}:{definition.__qualname__}", sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return name if found is definition else _local_names.setdefault(definition, f"{name}#{uuid.uuid4().hex}")


def resolve(name: str) -> Any:
    if "#" not in name:
        return pkgutil.resolve_name(name)
    for definition, local_name in list(_local_names.items()):
        if local_name == name:
            return definition
    raise RuntimeError(f"this graph calls {name.split('#')[0]}, which must be defined at the top level of a module")


def _encoded(value: Any) -> object:
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$class": name_of(type(value)), **fields}
    if hasattr(value, "item"):  # one of NumPy's scalars
        return value.item()
    raise TypeError(f"an option must be a plain value, a tuple, a dtype or a dataclass of those, got {value!r}")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _decoded(each) for key, each in value.items()}
    if "$dtype" in fields:
        return getattr(torch, fields["$dtype"])
    return resolve(fields.pop("$class"))(**fields) if "$class" in fields else fields
