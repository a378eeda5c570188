"""Building, caching and launching generated code."""
