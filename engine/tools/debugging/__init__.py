"""Looking inside: how a tensor was made, where its first NaN came from, and what takes memory and time."""
