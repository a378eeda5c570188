"""The tensors that are computed once from frozen weights, and the watch for writes to those weights."""
