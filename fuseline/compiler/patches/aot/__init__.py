"""Patches to AOTAutograd: tensors that share memory, saved tensors, and Python floats."""
