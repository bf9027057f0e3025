"""Tensors in users' Ray tasks and actors, which run ops on their caller's devices as clients of their own."""
