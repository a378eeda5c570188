"""Python's loops over a symbolic length, as one `scan` each. Dynamo would unroll them, for one length.

    attempts.py    what an attempt to trace has done, and how it starts again
    sequences.py   ranges, rows and lists whose length is symbolic
    tracing.py     one pass through a loop's body, and the variables that it carries
    rows.py        the tensors that the body indexes by its counter
    extraction.py  from the nodes of that pass to a `scan`
    capture.py     the patches that bring these to Dynamo
    gradients.py   the gradient of any `scan`, from the graph of one step in steps.py

Whatever these cannot prove makes Dynamo start again: with the first step unrolled, and then with all.
The other modules serve PyTorch's own loops and branches.
"""
