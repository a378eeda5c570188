"""Compiles realistic workloads for named GPUs, builds their kernels, and checks the binaries."""
