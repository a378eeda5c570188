"""A check of an object by the words of its memory sees what a call would."""

import ctypes
import sys

from torch._C._dynamo.guards import dict_version

from fuseline.runtime import object_fields
from fuseline.runtime.checklist import Checklist


def test_a_version_that_matches_a_word_by_chance():
    """In Python 3.14 that word names the dictionary's watchers, and stays as it is."""
    table, checklist = {"a": 1}, Checklist()
    first = dict_version(table)
    word = ctypes.c_uint64.from_address(id(table) + object_fields._VERSION).value
    assert first == word or sys.version_info >= (3, 12)
    object_fields.expect_same_entries(checklist, table, lambda table: dict_version(table) - first + word)
    holds = checklist.checker()
    assert holds()
    table["a"] = 2
    assert not holds()
