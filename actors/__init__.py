"""The Ray side: the device and scheduler actors, and starting or joining Ray."""

if __name__ != "eagre.actors":  # under a second name, every class would be loaded twice
    raise ImportError("this folder is a private part of the eagre package: use `import eagre`")
