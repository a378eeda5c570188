"""Kernels to source text."""
