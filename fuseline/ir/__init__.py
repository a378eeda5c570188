"""The loop-level IR: frozen, typed, printable data."""
