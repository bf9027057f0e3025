"""The inside of `eagre.numpy`: arrays with NumPy's views and in-place writes, on top of immutable values."""
