"""Patches to AOTAutograd, for graphs whose inputs and outputs share memory."""
