"""The path of an op: tensors, dispatch, planning and reading."""
