"""Loads a NumPy program with only its import changed."""

import re
from pathlib import Path
from typing import Any


def load(path: Path, library: str = "numpy") -> dict[str, Any]:
    """The names that the file defines, when it imports `library` in NumPy's place."""
    source = re.sub(r"\b(import|from) numpy\b", rf"\1 {library}", path.read_text())
    names: dict[str, Any] = {"__name__": path.stem}
    exec(compile(source, path, "exec"), names)
    return names
