"""AOTAutograd: functional ATen graphs, their split into forward and backward, and our autograd node."""
