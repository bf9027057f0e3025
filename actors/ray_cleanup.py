"""A small program that outlives a private Ray's driver, to end that Ray's last processes and remove its folder.

It acts when its standard input closes, which the driver does on shutdown and the system does if the driver is killed.
It is run by its path, so that it imports neither eagre nor Ray: `ray_cleanup.py RAY_FOLDER PSUTIL_PARENT_FOLDER`.
"""

import importlib
import os
import shutil
import sys
import time
from contextlib import suppress
from typing import Any

_ATTEMPTS = 50


def _belongs(process: Any, folder: str) -> bool:
    """Whether a process is part of the Ray that has this folder. A user's `tail` of one of its logs is not."""
    command = process.cmdline()
    if command and command[0].startswith("ray::"):  # a worker or an agent, which has replaced its command line
        inside = os.path.realpath(folder) + os.sep
        return any(file.path.startswith(inside) and getattr(file, "mode", "w") != "r" for file in process.open_files())
    flags = (f"--session-dir={folder}{os.sep}", f"--session_dir={folder}{os.sep}")
    return any(word == f"--temp-dir={folder}" or word.startswith(flags) for word in command)


def _kill_processes(psutil: Any, folder: str) -> int:
    """Left alone, Ray's agents would spend a minute trying to report that the rest has died."""
    killed = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # it has ended, or is another user's
            if _belongs(process, folder):
                process.kill()
                killed += 1
    return killed


def main(folder: str, psutil_parent: str) -> None:
    sys.path.append(psutil_parent)
    sys.stdin.buffer.read()
    psutil = importlib.import_module("psutil")  # only now, so as not to compete with Ray's start
    for _ in range(_ATTEMPTS):
        killed = _kill_processes(psutil, folder)
        shutil.rmtree(folder, ignore_errors=True)
        if not killed and not os.path.exists(folder):
            return
        time.sleep(0.02)  # a process that was starting or dying may have written to the folder again


if __name__ == "__main__":
    main(*sys.argv[1:])
