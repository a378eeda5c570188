"""Passes that choose algorithms and layouts for the CPU's drivers."""
