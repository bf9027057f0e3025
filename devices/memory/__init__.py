"""A device's values, their buffers, and the accounting of its memory."""
