"""The interpreter, and the pipeline that plans its work."""
