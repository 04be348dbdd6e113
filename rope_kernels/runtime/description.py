"""Writes what a compiled graph is to call as text that means the same in every process: no address and no counter."""

import dataclasses
import json
import pkgutil
import sys
import uuid
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

_names: "WeakKeyDictionary[Any, str]" = WeakKeyDictionary()
_definitions: "WeakValueDictionary[str, Any]" = WeakValueDictionary()


def describe(value: object) -> str:
    """JSON for plain values, tuples, mappings, dtypes, dataclasses and ops. Other values cannot be restored."""
    return json.dumps(value, default=_encoded, separators=(",", ":"))


def restore(description: str) -> Any:
    """The value that was described, with tuples for its sequences."""
    return _decoded(json.loads(description))


def name_of(definition: Any) -> str:
    """The import path of a class or a function, for `resolve`.

    One that no import reaches, or that has replaced another as in a notebook, gets a name for this process alone.
    """
    if definition not in _names:
        name, found = f"{definition.__module__}:{definition.__qualname__}", sys.modules.get(definition.__module__)
        for part in definition.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is not definition or _definitions.setdefault(name, definition) is not definition:
            name += f"#{uuid.uuid4().hex}"
        _names[definition], _definitions[name] = name, definition
    return _names[definition]


def resolve(name: str) -> Any:
    if "#" in name and name not in _definitions:
        raise RuntimeError(f"this graph needs {name.split('#')[0]}, which only the process that traced it could name")
    return _definitions.get(name) or pkgutil.resolve_name(name)


def _encoded(value: Any) -> object:
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$class": name_of(type(value)), **fields}
    if hasattr(value, "_all_options"):  # an op, as another's option
        return {"$class": name_of(type(value)), **value._all_options()}
    if isinstance(value, np.generic):
        return value.item()
    return {"$class": f"a {type(value).__name__}#{uuid.uuid4().hex}"}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _decoded(each) for key, each in value.items()}
    if "$dtype" in fields:
        return getattr(torch, fields["$dtype"])
    return resolve(fields.pop("$class"))(**fields) if "$class" in fields else fields
