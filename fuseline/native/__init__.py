"""The C++ library that generated kernels call."""
