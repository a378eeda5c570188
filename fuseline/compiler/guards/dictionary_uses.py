"""How a trace used each dictionary, so that its keys and their order are guarded only if they matter."""

from typing import Any

from torch._dynamo.variables import ConstantVariable, ConstDictVariable


class DictionaryUses:
    """Each dictionary is known by Dynamo's variable for it. To walk one is to read it in order."""

    def __init__(self) -> None:
        self._is_walked: dict[Any, bool] = {}  # by each variable that was read
        self._walked_keys: set[frozenset[Any]] = set()

    def note_read(self, variable: Any) -> None:
        self._is_walked.setdefault(variable, False)

    def note_walk(self, variable: Any) -> None:
        """Only literal keys count, as Dynamo itself guards on the order of a dictionary with others."""
        self._is_walked[variable] = True
        if isinstance(items := vars(variable)["items"], dict):
            self._walked_keys.add(
                frozenset(key.vt.value for key in items if type(key.vt) is ConstantVariable)
            )

    def is_untouched(self, variable: Any) -> bool:
        return type(variable) is ConstDictVariable and variable not in self._is_walked

    def is_walked(self, variable: Any) -> bool:
        return self._is_walked.get(variable, False)

    def may_show_order(self, dictionary: dict[Any, Any]) -> bool:
        """A copy, or the `**keywords` of a callee, can show the order only if it has two of the same keys."""
        return any(len(keys.intersection(dict.keys(dictionary))) > 1 for keys in self._walked_keys)
