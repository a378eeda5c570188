"""A compiled program as data: what the compiler gives, and the runtime reads."""
