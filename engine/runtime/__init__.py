"""Contexts, scopes and values."""
