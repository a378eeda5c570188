"""The numbers of constants.h, under the same names: `from fuseline.native.constants import VNNI_WORD`."""

import re
from pathlib import Path

_DEFINITION = re.compile(r"^constexpr \w+ (\w+) = (\d+)(?: << (\d+))?;", re.MULTILINE)
_NUMBERS = {
    name: int(number) << int(shift or 0)
    for name, number, shift in _DEFINITION.findall(Path(__file__).with_suffix(".h").read_text("utf-8"))
}


def __getattr__(name: str) -> int:
    if name not in _NUMBERS:
        raise AttributeError(f"native/constants.h does not define {name}")
    return _NUMBERS[name]
