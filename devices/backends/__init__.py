"""The hardware, and the code that runs a group of ops on it in one pass."""
