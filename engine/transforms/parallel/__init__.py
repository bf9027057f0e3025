"""The parallel device, and its collectives."""
