"""Traced functions: graphs of ops, their optimisation, their placement as programs, and control flow."""
