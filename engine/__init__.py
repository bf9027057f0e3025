"""The caller's side: contexts, tensors, dispatch, provenance and the ops."""

if __name__ != "eagre.engine":  # under a second name, every class would be loaded twice
    raise ImportError("this folder is a private part of the eagre package: use `import eagre`")
