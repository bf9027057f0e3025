"""Guests: users' Ray tasks and actors that were passed a tensor. Each is a client of the same devices as its caller."""
