"""Saving and loading tensors, on the caller's file system and as bytes. Loading never runs code from a file."""

import errno
import mmap
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from eagre.devices.protocol.errors import InvalidArgumentError, OpError
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.frontend import file_format, other_formats, trees
from eagre.engine.ops import creation


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes nested lists, tuples and dicts of tensors to a safetensors file, whole or not at all."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes a path and then the tensors, but its first argument is a {type(path).__name__}")
    old = _replaced_file(path)
    contents = file_format.Writer(trees.get(tree))
    target = os.fsdecode(os.path.realpath(path) if os.path.islink(path) else path)  # a link stays a link
    partial = os.path.join(os.path.dirname(target), f".{os.urandom(6).hex()}.partial")  # the target's name may be long
    try:
        try:
            _write(partial, contents, old)
            os.replace(partial, target)
        except BaseException:
            with suppress(OSError):  # it was never made, and the first error says why
                os.unlink(partial)
            raise
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), os.fspath(path)) from None


def _replaced_file(path: str | os.PathLike[str]) -> os.stat_result | None:
    """The status of the file that saving to this path would replace, if there is one."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):  # it is empty, or names a folder
            raise
        return None
    _require_regular_file(path, status, "write the bytes of eg.serialize_tensor to it instead")
    return status


def _require_regular_file(path: str | os.PathLike[str], status: os.stat_result, advice: str) -> None:
    """A pipe, a socket or a device can be neither replaced nor mapped, and opening one may wait for ever."""
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"Not a regular file ({advice})", os.fspath(path))


def _write(path: str, contents: file_format.Writer, old: os.stat_result | None) -> None:
    """Makes a new file, with the owner and permissions of the one that it will replace, and syncs it."""
    import safetensors.numpy

    # The library makes files that only their owner can read. This one shows what the user's umask allows.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb") as empty:
        wanted = old or os.fstat(empty.fileno())
    try:
        safetensors.numpy.save_file(contents.arrays, path, contents.metadata)
    except safetensors.SafetensorError as error:
        found = re.search(r"os error (\d+)", str(error))  # the library has the system's error only as text
        number = int(found[1]) if found else errno.EIO
        raise OSError(number, os.strerror(number) if found else str(error)) from None
    with open(path, "rb") as file:
        with suppress(OSError):  # a user may pass a file only to a group of their own, and only root to another user
            os.fchown(file.fileno(), -1, wanted.st_gid)
            os.fchown(file.fileno(), wanted.st_uid, -1)
        os.fchmod(file.fileno(), wanted.st_mode & 0o777)
        os.fsync(file.fileno())


def load(path: str | os.PathLike[str]) -> Any:
    """The tree that `save` wrote or, from any other safetensors file, a dict of tensors by name."""
    import safetensors

    if os.path.isdir(path) and (advice := other_formats.folder_advice(path)):
        raise OSError(errno.EISDIR, f"{os.strerror(errno.EISDIR)} ({advice})", os.fspath(path))
    _require_regular_file(path, os.stat(path), "pass its bytes to eg.parse_tensor instead")
    with open(path, "rb") as file, _reading(f"cannot load {os.fspath(path)}", file.read(other_formats.HEAD_BYTES)):
        with safetensors.safe_open(os.fsdecode(path), "numpy"):  # checks the header against the file's size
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
    with _reading("cannot parse the tensor", bytes(data[: other_formats.HEAD_BYTES])):
        safetensors.deserialize(bytes(data))  # type: ignore[no-untyped-call]
        tensor = file_format.read(bytes(data), _tensor)
        if not isinstance(tensor, Tensor):
            raise ValueError("the bytes hold a tree, not one tensor; write them to a file and use eg.load")
    return tensor


def _tensor(array: Any) -> Tensor:
    return creation.asarray(array, dtype=array.dtype)


@contextmanager
def _reading(failed: str, head: bytes) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        unknown = f"it is truncated, damaged, or not in the safetensors format ({error})"
        raise InvalidArgumentError(f"{failed}: {other_formats.file_advice(head) or unknown}") from None
    except OpError:
        raise
    except ValueError as error:
        raise InvalidArgumentError(f"{failed}: {error}") from error
    except (TypeError, LookupError, RecursionError) as error:
        raise InvalidArgumentError(f"{failed}: its description of the tree is damaged ({error!r})") from error
