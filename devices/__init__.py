"""What runs on a device: kernels, memory and the batch executor. Knows nothing of Ray."""

if __name__ != "eagre.devices":  # under a second name, every class would be loaded twice
    raise ImportError("this folder is a private part of the eagre package: use `import eagre`")
