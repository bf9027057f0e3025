"""What users call beside the ops: methods, NumPy's protocols, files and control of pending work."""
