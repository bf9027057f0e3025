"""Starts or joins Ray without outside traffic or printed output, and leaves the process's settings as they were."""

import faulthandler
import functools
import inspect
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from eagre.actors import ray_cleanup
from eagre.devices.protocol.errors import UnavailableError

# Ray's own processes inherit these. They apply to a private Ray alone, never to a user's cluster.
QUIET_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` would upload the working directory
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it aborts the process after a handled SIGTERM
    "RAY_worker_niceness": "0",  # devices do the program's work, so they get the same priority as it has
    # Idle BLAS threads spin for 2**20 cycles, not 2**28, as they take cores from the caller and from a device's loops.
    "OPENBLAS_THREAD_TIMEOUT": os.environ.get("OPENBLAS_THREAD_TIMEOUT", "20"),
    # Without a dashboard nobody reads these, and they add to the cost of every call.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_QUIET_CONSTANTS = {
    "ENABLE_RAY_CLUSTER": False,
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
}
_START_SECONDS = 180
_REGISTER_SECONDS = 5  # after which Ray does its own waiting
_CLEANUP_SECONDS = 10
# A Unix socket's path has at most 103 bytes on macOS and 107 on Linux. Ray adds up to 63 to its folder's path.
_MAX_FOLDER_BYTES = (103 if sys.platform == "darwin" else 107) - 63

_lock = threading.Lock()
_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
_ray_thread: threading.Thread | None = None
_own_session: object | None = None
_folder: "_Folder | None" = None  # of the private Ray


def session() -> object | None:
    """An object that identifies this process's connection to Ray; `None` without one."""
    worker = sys.modules.get("ray._private.worker")
    return worker.global_worker.node if worker and worker.global_worker.connected else None


def connect(address: str | None) -> object:
    """Uses the running Ray, else joins `address` or `RAY_ADDRESS`, else starts a private one."""
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    _refuse_ray_client(address)
    _on_ray_thread(lambda: _connect(address))
    return session()


def disconnect() -> None:
    """Ends the connection, and the private Ray with it, if eagre made it."""
    if _own_session is not None and _own_session is session():
        _on_ray_thread(lambda: sys.modules["ray"].shutdown(wait_for_processes=True))
    if _folder is not None:  # also if the user has shut the private Ray down
        _on_ray_thread(_remove_folder)


def _refuse_ray_client(address: str) -> None:
    client = sys.modules.get("ray.util.client")
    if "://" in address or (client is not None and client.ray.is_connected()):
        raise UnavailableError(
            "eagre does not run through Ray Client (ray://), whose calls are too slow for eager ops. "
            "Run the program on the cluster instead: `ray job submit -- python program.py`"
        )


def _on_ray_thread(job: Callable[[], None]) -> None:
    """Runs a job on a thread that never ends: Ray's daemons die with the thread that started them.

    Off the main thread, Ray also leaves signal handlers alone, and Ctrl-C cannot stop it halfway.
    """
    global _ray_thread
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def report() -> None:
        try:
            job()
            outcome.put(None)
        except BaseException as error:
            outcome.put(error)

    def serve() -> None:
        while True:
            _jobs.get()()

    with _lock:
        if _ray_thread is None or not _ray_thread.is_alive():
            _ray_thread = threading.Thread(target=serve, name="eagre-ray", daemon=True)
            _ray_thread.start()
    _jobs.put(report)
    try:
        error = outcome.get(timeout=_START_SECONDS)
    except Empty:
        raise UnavailableError(f"Ray did not answer within {_START_SECONDS} s") from None
    if error is not None:
        raise error


def _connect(address: str) -> None:
    global _own_session, _folder
    if session() is not None:
        return
    _remove_folder()
    with _process_restored():
        with _without_widget_advice():
            import ray

        if address == "local":
            try:
                with quiet_start():
                    _folder = _Folder()
                    ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=_folder.path)
            except Exception as error:  # Ray raises the bare class when it times out on a busy machine
                _remove_folder()
                raise UnavailableError(f"the private Ray did not start; the next op tries again: {error}") from error
            _hide_worker_death_messages(session())
        else:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise UnavailableError(f"cannot join the Ray cluster at {address!r}: {error}") from error
    _own_session = session()


class _Folder:
    """A new folder for a private Ray's sockets, logs and spilled objects, and the process that will remove it."""

    def __init__(self) -> None:
        import psutil  # Ray has put its own copy on the path
        from ray._common.utils import get_default_system_temp_dir

        parent = os.path.abspath(get_default_system_temp_dir())  # `RAY_TMPDIR` or `TMPDIR`, if set
        if len(os.fsencode(os.path.join(parent, "eagre-12345678"))) > _MAX_FOLDER_BYTES:
            parent = "/tmp"
        os.makedirs(parent, exist_ok=True)
        self.path = tempfile.mkdtemp(prefix="eagre-", dir=parent)
        self._cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", ray_cleanup.__file__, self.path, os.path.dirname(psutil.__path__[0])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,  # so that Ctrl-C, or a signal to the driver's process group, spares it
        )

    def release(self) -> None:
        """Closes this process's end of the pipe. The cleaner acts once no process has that end open."""
        assert self._cleaner.stdin
        self._cleaner.stdin.close()

    def remove(self) -> None:
        self.release()
        with suppress(subprocess.TimeoutExpired):  # it goes on alone
            self._cleaner.wait(_CLEANUP_SECONDS)
        shutil.rmtree(self.path, ignore_errors=True)  # in case someone has killed the cleaner


def _remove_folder() -> None:
    global _folder
    folder, _folder = _folder, None
    if folder is not None:
        folder.remove()


def _forget_folder() -> None:
    """A forked child must neither remove its parent's folder nor delay its removal."""
    global _folder
    folder, _folder = _folder, None
    if folder is not None:
        folder.release()


os.register_at_fork(after_in_child=_forget_folder)


def _hide_worker_death_messages(private: object) -> None:
    """Ray prints a paragraph when a worker dies. eagre reports a device's death itself, and Ray a task's in its error.

    Everything else is still printed, and so is all of any other Ray that this process joins later.
    """
    worker: Any = sys.modules["ray._private.worker"]
    original = inspect.unwrap(worker.print_to_stdstream)

    @functools.wraps(original)
    def print_others(data: dict[str, Any], ignore_prefix: bool) -> None:
        notice = data.get("pid") == "raylet" and all(line.startswith("A worker died") for line in data["lines"])
        if not (notice and session() is private):
            original(data, ignore_prefix)

    worker.print_to_stdstream = print_others


@contextmanager
def quiet_start() -> Iterator[None]:
    """While it lasts, Ray nodes start on loopback and without the API server.

    That server sends requests to cloud metadata addresses, whatever the dashboard and usage settings.
    """
    from ray._private import node, ray_constants, services, utils

    _ensure_token()
    with ExitStack() as stack:
        stack.enter_context(_environment(QUIET_ENVIRONMENT))
        for name, value in _QUIET_CONSTANTS.items():
            stack.enter_context(_replaced(ray_constants, name, value))
        stack.enter_context(_replaced(node.Node, "start_api_server", lambda *args, **kwargs: None))
        stack.enter_context(_replaced(node.Node, "start_monitor", lambda *args, **kwargs: None))  # autoscaler
        # Without a dashboard, the node's agent need not serve one, nor this process load its libraries.
        stack.enter_context(_replaced(utils, "get_dashboard_dependency_error", ImportError))
        stack.enter_context(_replaced(services, "get_node", functools.partial(_once_registered, services.get_node)))
        yield


def _once_registered(get_node: Callable[[str, str], Any], address: str, node_id: str) -> Any:
    """Polls for a starting node. Ray looks only once a second, which adds half a second to a start on average."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    client, deadline = GcsClient(address=address), time.monotonic() + _REGISTER_SECONDS
    while time.monotonic() < deadline and node_id not in (id.hex() for id in client.get_all_node_info()):
        time.sleep(0.02)
    return get_node(address, node_id)


def _ensure_token() -> None:
    """Makes the token that keeps other local users out, as Ray would, but without announcing it."""
    if "RAY_AUTH_TOKEN" not in os.environ and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        with suppress(OSError):  # it exists, or Ray will say why it cannot
            path = os.path.expanduser("~/.ray/auth_token")
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(os.urandom(32).hex())


@contextmanager
def _process_restored() -> Iterator[None]:
    """Undoes what importing and starting Ray does to the interpreter."""
    excepthook, traced_faults = sys.excepthook, faulthandler.is_enabled()
    log_level = logging.getLogger("ray").level
    before = {name: value for name, value in os.environ.items() if _is_rays(name)}
    try:
        yield
    finally:
        sys.excepthook = excepthook
        logging.getLogger("ray").setLevel(log_level or logging.WARNING)  # ERROR was only for a silent start
        if not traced_faults:
            faulthandler.disable()
        for name in [name for name in os.environ if _is_rays(name) and name not in before]:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _without_widget_advice() -> Iterator[None]:
    """Imported in a notebook, Ray asks twice for ipywidgets, which eagre does not use."""
    with _replaced(logging.getLogger("ray.widgets.util"), "disabled", True):
        if "ipykernel" in sys.modules:  # this filter stays, as `catch_warnings` is not safe beside other threads
            warnings.filterwarnings("ignore", "IProgress not found", module="tqdm.auto")
        yield


def _is_rays(variable: str) -> bool:
    return variable.startswith("RAY_") or variable == "PYTHONBREAKPOINT"


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)  # fails loudly if Ray has renamed it
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
