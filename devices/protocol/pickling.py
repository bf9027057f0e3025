"""Users' functions, packed for devices. They come only from the running program, never from a file."""

import pickle
import sys
from typing import Any


def pack(definition: Any, what: str) -> bytes:
    import cloudpickle

    try:
        return pickle.dumps((sys.path, cloudpickle.dumps(definition)))
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to a device: {error}") from None


def unpack(packed: bytes) -> Any:
    search_path, definition = pickle.loads(packed)
    # A device on the caller's file system then finds the modules that the caller imported.
    sys.path += [folder for folder in search_path if folder not in sys.path]
    try:
        return pickle.loads(definition)
    except ImportError as error:
        raise ImportError(f"{error} on this device's node; install it there or ship it in runtime_env") from None
