"""The loop compiler. Importing it needs neither LLVM nor CuPy."""
