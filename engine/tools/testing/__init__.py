"""What `eg.testing` and the pytest plugin are made of."""
