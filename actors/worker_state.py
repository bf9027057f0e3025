"""What Ray is doing with this process and thread, as far as passing tensors depends on it. It imports no Ray."""

import os
import sys
import threading
from types import FrameType
from typing import Any, Literal

from eagre.actors import private_ray

_SERIALIZER = os.path.join("ray", "_private", "serialization.py")
_OUTGOING_CALLS = {"invocation", "_actor_method_call", "_remote", "put_object"}


def _worker() -> Any:
    return sys.modules["ray._private.worker"].global_worker if private_ray.session() else None


def role() -> Literal["program", "task", "actor"]:
    if (worker := _worker()) is None or worker.mode != sys.modules["ray"].WORKER_MODE:
        return "program"
    return "task" if worker.actor_id.is_nil() else "actor"


def task_id() -> object | None:
    """The id of the task that runs on this thread; `None` on the threads that a task has started."""
    return _worker().current_task_id if threading.current_thread() is threading.main_thread() else None


def is_between_tasks() -> bool:
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return role() == "task" and main is not None and main.f_code.co_name == "main_loop"


def is_serializing() -> bool:
    """Whether Ray's serializer, and not plain pickle, is at work on this thread."""
    return (worker := _worker()) is not None and worker.get_serialization_context().is_in_band_serialization()


def is_serializing_a_result() -> bool:
    """Whether Ray is pickling a task's result, and not an argument or for `ray.put`. Only the stack shows it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == "serialize" and _is_serializer(frame)):
        frame = frame.f_back
    caller = frame and frame.f_back
    return role() != "program" and not (caller and caller.f_code.co_name in _OUTGOING_CALLS)


def _is_serializer(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_SERIALIZER)


def is_deserializing() -> bool:
    """Whether this thread holds the lock under which Ray unpickles, so that no other could finish a `ray.get`."""
    return (worker := _worker()) is not None and worker.function_actor_manager.lock._is_owned()
