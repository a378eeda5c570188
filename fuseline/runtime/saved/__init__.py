"""Loads and runs saved models. Nothing here imports PyTorch or sympy, or needs a compiler or the cache."""
