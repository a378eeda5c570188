"""From stages to kernels: fusion, loop order, launch order and memory."""
