"""From the user's callable to a compiled one: options, capture, graph rewrites and reports."""
