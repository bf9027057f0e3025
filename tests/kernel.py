"""A real IPython kernel, driven as a notebook's front end drives it."""

import os
import re
import sys
import textwrap
from dataclasses import dataclass, field

from helpers import PATIENCE
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


@dataclass
class Cell:
    """What a cell has shown."""

    number: int = 0
    stdout: str = ""
    stderr: str = ""
    error: str = ""  # the traceback, without colours
    result: dict = field(default_factory=dict)
    displays: list = field(default_factory=list)  # updates too, in order


class Kernel:
    def __init__(self, folder):
        self._manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self._manager._kernel_spec = KernelSpec(argv=command, language="python")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        self._manager.start_kernel(cwd=folder, env=inherited | {"IPYTHONDIR": str(folder / "ipython")})
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(PATIENCE)

    def run(self, source, on_output=lambda cell: None):
        cell = Cell()

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif kind == "error":
                cell.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "execute_result":
                cell.result = content["data"]
            elif kind in ("display_data", "update_display_data"):
                cell.displays.append(content["data"])
            on_output(cell)

        source = textwrap.dedent(source).strip()
        reply = self._client.execute_interactive(source, output_hook=note, timeout=PATIENCE, stop_on_error=False)
        cell.number = reply["content"]["execution_count"]
        return cell

    def interrupt(self):
        self._manager.interrupt_kernel()

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel()
