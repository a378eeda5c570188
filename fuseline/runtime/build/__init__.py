"""From C++ source to a loaded library: the toolchain, the cache and the loader."""
