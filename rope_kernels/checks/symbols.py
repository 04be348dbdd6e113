"""Integers that write down what is asked of them.

The checks are ordinary code over integers. Run on symbols, they give the same answers, and leave a `Transcript`: the
few lines of Python that decide whether another call takes the same path. All that is constant has folded away.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rope_kernels.spec import Index


class Transcript:
    """The source lines of a plan as the checks record them, and the objects that those lines name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, object] = {}

    def assign(self, source: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        return name

    def require(self, source: str) -> None:
        if (line := f"if not ({source}): return False") not in self.lines:
            self.lines.append(line)

    def symbol(self, source: str, value: int) -> "Symbol":
        """A new symbol. `source` must need no brackets around it, as a name or a call does not."""
        return Symbol(self, value, {source: 1}, 0)

    def source_of(self, value: object) -> str:
        if isinstance(value, Symbol):
            return value.source
        if type(value) is tuple:
            return f"({''.join(f'{self.source_of(each)}, ' for each in value)})"
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = f"c{len(self.objects)}"
        self.objects[name] = value
        return name


def _operator(sign: str, compute: Callable[[int, int], int], *, reflected: bool = False) -> Any:
    def apply(self: "Symbol", other: object) -> Index:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value, source_of = compute(concrete(left), concrete(right)), self.transcript.source_of
        if isinstance(value, bool) and isinstance(left - right, int):
            return value
        return self.transcript.symbol(f"(({source_of(left)}) {sign} ({source_of(right)}))", value)

    return apply


class Symbol:
    """A symbolic integer: `constant` plus multiples of the expressions in `terms`. In this call it is `value`."""

    def __init__(self, transcript: Transcript, value: int, terms: Mapping[str, int], constant: int) -> None:
        self.transcript, self.value, self.terms, self.constant = transcript, value, terms, constant

    @property
    def source(self) -> str:
        parts = [term if factor == 1 else f"{factor} * {term}" for term, factor in self.terms.items()]
        return " + ".join([*parts, str(self.constant)] if self.constant else parts).replace("+ -1 * ", "- ")

    def __repr__(self) -> str:
        return repr(self.value)

    def __bool__(self) -> bool:
        self.transcript.require(self.source if self.value else f"not {self.source}")
        return bool(self.value)

    def __index__(self) -> int:
        self.transcript.require(f"{self.source} == {self.value}")
        return self.value

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, Symbol):
            return Symbol(self.transcript, self.value + other, self.terms, self.constant + other)
        sums = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in {**self.terms, **other.terms}}
        terms, value = {term: factor for term, factor in sums.items() if factor}, self.value + other.value
        return Symbol(self.transcript, value, terms, self.constant + other.constant) if terms else value

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, Symbol):
            return self._product(other)
        terms = {term: factor * other for term, factor in self.terms.items()}
        return Symbol(self.transcript, self.value * other, terms, self.constant * other) if other else 0

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __rsub__(self, other: Index) -> Index:
        return self * -1 + other

    __radd__, __rmul__, _product = __add__, __mul__, _operator("*", operator.mul)
    __floordiv__, __rfloordiv__ = (_operator("//", operator.floordiv, reflected=side) for side in (False, True))
    __mod__, __rmod__ = (_operator("%", operator.mod, reflected=side) for side in (False, True))
    __eq__, __ne__ = _operator("==", operator.eq), _operator("!=", operator.ne)
    __lt__, __le__ = _operator("<", operator.lt), _operator("<=", operator.le)
    __gt__, __ge__ = _operator(">", operator.gt), _operator(">=", operator.ge)


def concrete(value: Any) -> Any:
    """The plain value in this call. No guard is recorded, so it may steer a search but never decide a result."""
    if type(value) is tuple:
        return tuple(map(concrete, value))
    return value.value if isinstance(value, Symbol) else value


def computed_once(value: Index) -> Index:
    """The same value, computed once for all its uses."""
    if not isinstance(value, Symbol):
        return value
    return value.transcript.symbol(value.transcript.assign(value.source), value.value)


def any_of(conditions: Iterable[Index]) -> Index:
    """`any`, as one condition, so that a transcript does not depend on which of them held."""
    return _joined(conditions, "or", decisive=True)


def all_of(conditions: Iterable[Index]) -> Index:
    return _joined(conditions, "and", decisive=False)


def opaque_call(function: Callable[..., int], *arguments: Any) -> Index:
    """A call that a transcript makes again, and does not look into. The arguments are integers or tuples of them."""
    value, symbols = function(*concrete(arguments)), _symbols(arguments)
    if not symbols:
        return value
    transcript = symbols[0].transcript
    return transcript.symbol(transcript.source_of(function) + transcript.source_of(arguments), value)


def _symbols(value: object) -> list[Symbol]:
    if type(value) is tuple:
        return [symbol for each in value for symbol in _symbols(each)]
    return [value] if isinstance(value, Symbol) else []


def _joined(conditions: Iterable[Index], word: str, *, decisive: bool) -> Index:
    symbols = []
    for condition in conditions:
        if isinstance(condition, Symbol):
            symbols.append(condition)
        elif bool(condition) is decisive:
            return decisive
    if not symbols:
        return not decisive
    value = (any if decisive else all)(symbol.value for symbol in symbols)
    return symbols[0].transcript.symbol(f"({f' {word} '.join(symbol.source for symbol in symbols)})", value)
