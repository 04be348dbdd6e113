"""Typed reading of one level of a config, with errors that name the key by its path."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rope_kernels.checks.options import integer

T = TypeVar("T")
Check = Callable[[str, Any], T]


def count(name: str, value: object, *, minimum: int = 1) -> int:
    """Check an integer, which some writers save as 4096.0."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return integer(name, whole, minimum=minimum, maximum=sys.maxsize)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def list_of(check: Check[T]) -> Check[tuple[T, ...]]:
    def check_list(name: str, values: object) -> tuple[T, ...]:
        if not isinstance(values, list | tuple):
            raise TypeError(f"{name} must be a list, got {values!r}")
        return tuple(check(f"{name}[{index}]", value) for index, value in enumerate(values))

    return check_list


def common_value(values_by_key: Mapping[str, T | None]) -> T | None:
    """Return the value that the keys share, or `None` if none has one. Raise if two differ."""
    given = {name: value for name, value in values_by_key.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        listing = " but ".join(f"{name} gives {value!r}" for name, value in given.items())
        raise ValueError(f"config has conflicting keys: {listing}")
    return first


def missing_key_error(name: str, override: str) -> ValueError:
    return ValueError(
        f"config has no {name}. Add it, pass {override}=, or pass the model's transformers config, "
        "which fills in the values that a file leaves out."
    )


@dataclass(frozen=True)
class Section:
    """A mapping in a config. A null counts as an absent key."""

    values: Mapping[str, Any]
    prefix: str = ""
    original_paths: Mapping[str, str] = field(default_factory=dict)  # The paths of keys that came from another section.

    def path(self, key: str) -> str:
        return self.original_paths.get(key, f"{self.prefix}{key}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, check: Check[T], *aliases: str) -> T | None:
        """Return the checked value under any of these keys, which must agree, or `None`."""
        return common_value(
            {self.path(key): check(self.path(key), self.values[key]) for key in aliases if self.has(key)}
        )

    def require(self, check: Check[T], *aliases: str, override: str) -> T:
        """Like `get`, but an absent key is an error that suggests the constructor keyword `override`."""
        value = self.get(check, *aliases)
        if value is None:
            raise missing_key_error(self.path(aliases[0]), override)
        return value

    def size(self, *keys: str) -> int:
        """Return the size under the first of these keys that is present, or 0."""
        key = next(filter(self.has, keys), None)
        return count(self.path(key), self.values[key], minimum=0) if key else 0

    def child(self, key: str) -> "Section":
        values = self.values[key] if self.has(key) else {}
        if not isinstance(values, Mapping):
            raise TypeError(f"{self.path(key)} must be a mapping, got {values!r}")
        return Section({str(name): value for name, value in values.items()}, f"{self.path(key)}.")

    def child_if_mapping(self, key: str) -> "Section":
        """Like `child`, but empty if the value is no mapping, since other models may use the key for something else."""
        return self.child(key) if isinstance(self.values.get(key), Mapping) else Section({})

    def updated(self, other: "Section") -> "Section":
        """Return this section with the other's values on top."""
        given = {key: value for key, value in other.values.items() if value is not None or key not in self.values}
        prefix = self.prefix if self.values or not other.values else other.prefix
        return Section(
            {**self.values, **given}, prefix, {**self.original_paths, **{key: other.path(key) for key in given}}
        )

    def without(self, *keys: str) -> "Section":
        dropped = set(keys)
        return Section(
            {key: value for key, value in self.values.items() if key not in dropped}, self.prefix, self.original_paths
        )

    def renamed(self, **new_to_old: str) -> "Section":
        """Return only the named values, under new keys."""
        present = {new: old for new, old in new_to_old.items() if self.has(old)}
        values = {new: self.values[old] for new, old in present.items()}
        return Section(values, self.prefix, {new: self.path(old) for new, old in present.items()})
