"""Rebuilding a dead device: from the last checkpoint, by sending it the same batches again."""
