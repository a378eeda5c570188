"""ATen ops as stages, a module for each family. Importing a module registers its rules."""

import importlib
import pkgutil

from fuseline.lowering.rules.registry import find_rule

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["find_rule"]
