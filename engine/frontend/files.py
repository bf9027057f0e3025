"""Saving and loading tensors, on the caller's file system and as bytes. Loading never runs code from a file."""

import errno
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagre.devices.protocol.errors import InvalidArgumentError, OpError
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.frontend import file_format, trees
from eagre.engine.ops import creation


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes nested lists, tuples and dicts of tensors to a safetensors file, whole or not at all."""
    import safetensors.numpy

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes a path and then the tensors, but its first argument is a {type(path).__name__}")
    target = os.path.realpath(path)
    if os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    contents = file_format.Writer(trees.get(tree))
    partial = f"{target}.{os.urandom(4).hex()}.partial"
    try:
        with open(partial, "xb") as probe:  # a bad folder gets the usual error, and the file the usual permissions
            mode = os.stat(target if os.path.exists(target) else probe.fileno()).st_mode
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        try:
            safetensors.numpy.save_file(contents.arrays, partial, contents.metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {target}: {error}") from None
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        os.chmod(partial, mode & 0o777)
        os.replace(partial, target)
    except BaseException:
        os.unlink(partial)
        raise


def load(path: str | os.PathLike[str]) -> Any:
    """The tree that `save` wrote or, from any other safetensors file, a dict of tensors by name."""
    import safetensors

    with open(path, "rb") as file, _reading(f"cannot load {os.fspath(path)}"):
        with safetensors.safe_open(path, "numpy"):  # checks the header against the file's size
            pass
        return file_format.read(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), _tensor)


def serialize_tensor(t: TensorLike) -> bytes:
    """One tensor as bytes, in the format of `save`."""
    import safetensors.numpy

    contents = file_format.Writer(creation.asarray(t).numpy(copy=False))
    return safetensors.numpy.save(contents.arrays, contents.metadata)


def parse_tensor(data: bytes) -> Tensor:
    """The tensor that `serialize_tensor` turned into these bytes."""
    import safetensors

    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"parse_tensor takes bytes, not a {type(data).__name__}")
    with _reading("cannot parse the tensor"):
        safetensors.deserialize(bytes(data))  # type: ignore[no-untyped-call]
        tensor = file_format.read(bytes(data), _tensor)
        if not isinstance(tensor, Tensor):
            raise ValueError("the bytes hold a tree, not one tensor; write them to a file and use eg.load")
    return tensor


def _tensor(array: Any) -> Tensor:
    return creation.asarray(array, dtype=array.dtype)


@contextmanager
def _reading(failed: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise InvalidArgumentError(f"{failed}: it is truncated, or not in the safetensors format ({error})") from None
    except OpError:
        raise
    except ValueError as error:
        raise InvalidArgumentError(f"{failed}: {error}") from error
    except (TypeError, LookupError, RecursionError) as error:
        raise InvalidArgumentError(f"{failed}: its description of the tree is damaged ({error!r})") from error
