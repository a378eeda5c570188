"""Patches to the imitation of NumPy that Dynamo traces in place of NumPy."""
