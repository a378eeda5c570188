"""Attention on a GPU: a fused Triton kernel, and PyTorch's own kernels to time it against."""
