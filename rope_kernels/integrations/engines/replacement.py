"""One attribute of an engine's object, with our value in the place of its own."""

from typing import Any


class Replacement:
    """It starts out aside. A value that other code sets in the meantime stays.

    Attributes:
        theirs: The object's own value, or None if it had only its class's.
    """

    def __init__(self, owner: object, name: str, ours: Any) -> None:
        self._namespace, self._name = vars(owner), name
        self.ours, self.theirs, self.is_installed = ours, self._namespace.get(name), False

    def set_aside(self, is_aside: bool) -> None:
        old, new = (self.ours, self.theirs) if is_aside else (self.theirs, self.ours)
        if self._namespace.get(self._name) is not old:
            return
        self.is_installed = not is_aside
        if new is None:
            self._namespace.pop(self._name, None)
        else:
            self._namespace[self._name] = new
