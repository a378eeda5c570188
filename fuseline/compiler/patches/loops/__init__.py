"""Python's loops over a symbolic length, as one `scan` each. Dynamo would unroll them, for one length.

    sequences.py   ranges, rows and lists whose length is symbolic
    tracing.py     one pass through a loop's body, and the variables that it carries
    rows.py        the tensors that the body indexes by its counter
    extraction.py  from the nodes of that pass to a `scan`
    capture.py     the patches that bring these to Dynamo
    gradients.py   the gradient of any `scan`

Whatever these cannot prove makes Dynamo start again: with the first step unrolled, and then with all.
"""
