"""Libraries that are imported on first use, to keep `import eagre` quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eagre.actors.signals import deferring_signals


class _LazyModule:
    """Signal handlers wait for the import, since pybind11 would turn what they raise into an `ImportError`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> Any:
        if member.startswith("_"):  # such as tools look for on every global
            raise AttributeError(member)
        return vars(self).setdefault(member, getattr(deferring_signals(import_module, self._name), member))

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)  # for the functions that are pickled with their globals


if TYPE_CHECKING:
    import optree as optree
else:
    optree = _LazyModule("optree")
