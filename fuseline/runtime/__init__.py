"""Builds, loads and runs what the compiler gives."""
