"""Running Triton kernels, on a GPU or in the interpreter. Only `program` can be imported without Triton."""
