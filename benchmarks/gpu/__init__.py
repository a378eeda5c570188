"""Timings on a GPU, and an audit of the GPU's kernels that needs none."""
