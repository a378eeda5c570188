"""Every change that Fuseline makes to PyTorch, where tracing would give a wrong answer or a slower graph.

`catalog.py` lists those that hold only while a graph is traced, each with its reason and its releases.
`dynamo/lasting.py` holds the few that stay.

    dynamo/   guards, symbolic sizes, library code, other threads
    python/   the meaning of the Python around the ops
    numpy/    Dynamo's imitation of NumPy
    ops/      the shapes, strides and decompositions of single ops
    aot/      AOTAutograd
"""
