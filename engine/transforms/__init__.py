"""Gradients, traced functions, the parallel device, variables and custom ops."""
