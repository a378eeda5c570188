"""Checks an object's class, its attributes' dictionary, or a dictionary's state, by one word of its memory.

A call would wait for each object in turn, where the words of thousands can be fetched together.
An answer that is not found in its usual place, as in another version of Python, is asked for each time.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from fuseline.runtime.checklist import Checklist

_WORD = 8
_CLASS = object.__basicsize__ - _WORD
_LENGTH, _VERSION = _CLASS + _WORD, _CLASS + 2 * _WORD  # in a dictionary
_ATTRIBUTES, _MANAGED_DICT = -3 * _WORD, 1 << 4  # before an object whose class has that flag


def expect_same_class_and_attributes(checklist: Checklist, owner: Any) -> None:
    """The attributes stay in the same dictionary, which may change."""
    cls, attributes = type(owner), vars(owner)
    if not _expect_word(checklist, owner, _CLASS, id(cls), cls):
        checklist.expect_object(cls, type, owner)
    is_managed = cls.__flags__ & _MANAGED_DICT
    if not (is_managed and _expect_word(checklist, owner, _ATTRIBUTES, id(attributes), attributes)):
        checklist.expect_object(attributes, getattr, owner, "__dict__")


def expect_same_entries(checklist: Checklist, table: dict[Any, Any], version: Callable[[Any], int]) -> None:
    # From Python 3.12, `update` of an empty dictionary may leave its version as it is.
    read, offset = (version, _VERSION) if table else (len, _LENGTH)
    # From then on PyTorch also counts versions itself, so the word could match only by chance.
    has_word = not table or sys.version_info < (3, 12)
    if not (has_word and _expect_word(checklist, table, offset, read(table), None)):
        checklist.expect_same_number(read, table)


def _expect_word(checklist: Checklist, owner: Any, offset: int, number: int, named: Any) -> bool:
    """False if the number does not lie there. `named` is the object whose address it is, if any."""
    expected = bytes(ctypes.c_uint64(number))
    if is_there := ctypes.string_at(id(owner) + offset, _WORD) == expected:
        checklist.expect_bytes(id(owner) + offset, expected, owner, named)
    return is_there
