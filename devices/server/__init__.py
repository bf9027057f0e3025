"""What a device does for its clients: batches, reads, checkpoints, replays and the search for a NaN."""
