"""The compiler behind `jit_compile=True`. Importing it needs neither Numba nor CuPy."""
