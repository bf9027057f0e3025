"""Definitions and helpers that need no context and no Ray."""
