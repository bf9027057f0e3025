"""Keeps compiled code in a folder that processes may share. Whatever goes wrong here only costs a compilation."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

MAX_BYTES = 64 << 20
_SUFFIX = ".loop"
_WRITES_PER_TRIM = 64
_logger = logging.getLogger("eagre")


class DiskCache:
    """An entry is a checksum and the code. It appears by a rename, and its time of change is that of its last use."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._writes = folder, 0

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        """The code for a key, which must name all that it depends on."""
        path = self._folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)
        try:
            self._check_private()
            entry = path.read_bytes()
            if entry == _entry(path, code := entry[hashlib.sha256().digest_size :]):
                if os.access(path, os.W_OK):
                    os.utime(path)
                return code
        except OSError as error:
            _logger.debug("eagre: no compiled code was read: %s", error)
        code = make()
        try:
            self._put(path, code)
        except OSError as error:
            _logger.debug("eagre: compiled code was not kept: %s", error)
        return code

    def _check_private(self) -> None:
        """Whoever can write here could make a device run any code."""
        status = self._folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {self._folder}")

    def _put(self, path: Path, code: bytes) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._check_private()
        handle, temporary = tempfile.mkstemp(_SUFFIX, dir=self._folder)  # if it is left behind, it is trimmed in time
        with open(handle, "wb") as file:
            file.write(_entry(path, code))
        os.replace(temporary, path)
        if self._writes % _WRITES_PER_TRIM == 0:
            self._trim()
        self._writes += 1

    def _trim(self) -> None:
        entries, total = [(path.stat(), path) for path in self._folder.glob(f"*{_SUFFIX}")], 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += max(status.st_size, status.st_blocks * 512)
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)


def _entry(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest() + code
