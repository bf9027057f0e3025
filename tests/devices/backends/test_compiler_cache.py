"""When loops are compiled, and how their code is kept."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_programs import Device, op_by_op, trace

from eagre.devices.backends.compiler import disk_cache, llvm
from eagre.devices.backends.compiler.disk_cache import DiskCache
from eagre.devices.backends.hardware import Hardware

X = np.linspace(0, 1, 100_000)
PROGRAM = trace(lambda xp, x: (x * x + 1.0) / (x + 2.0), X)


def device_with_cache(folder):
    return Device(hardware=lambda limit, compiles: Hardware(limit, True, str(folder))).put(X)


def run(device, times):
    """How many ops each back end ran."""
    device.executor.recorder = None
    backends = device.backends()
    for _ in range(times):
        assert device.call(PROGRAM)[0].tobytes() == op_by_op(PROGRAM, X)[0].tobytes()
        device.run(list(PROGRAM.outputs))
    return backends()


def obstacles(device):
    return set(device.executor.recorder.recording.obstacles.values())


def test_a_loop_is_compiled_once_it_has_cost_enough_and_no_op_waits_for_that(tmp_path, monkeypatch):
    may_end, real = threading.Event(), llvm._object_code
    monkeypatch.setattr(llvm, "_object_code", lambda source: may_end.wait(60) and real(source))
    device = device_with_cache(tmp_path)
    assert run(device, 2) == {}
    assert obstacles(device) == {"it had not yet run long enough to be worth compiling"}
    assert run(device, 30) == {}
    assert obstacles(device) == {"it was being compiled"}
    may_end.set()
    device.executor.hardware.compiler.wait()
    assert run(device, 1) == {"compiled": 4}


def test_another_process_finds_the_code_and_a_failed_compilation_costs_only_speed(tmp_path, monkeypatch):
    def warmed(folder):
        device = device_with_cache(folder)
        run(device, 30)
        device.executor.hardware.compiler.wait()
        return device

    warmed(tmp_path / "first")
    monkeypatch.setattr(llvm, "_object_code", lambda source: 1 / 0)
    assert run(warmed(tmp_path / "first"), 1) == {"compiled": 4}
    assert run(device := warmed(tmp_path / "second"), 1) == {}
    assert all("ZeroDivisionError" in reason for reason in obstacles(device))


def test_the_key_names_the_compiler_and_the_processor():
    assert str(llvm.binding.llvm_version_info) in llvm._TARGET and llvm.binding.get_host_cpu_name() in llvm._TARGET


def test_the_folder_and_its_entries_are_private(tmp_path):
    cache = DiskCache(tmp_path / "new")
    assert [cache.get("key", lambda code=code: code) for code in (b"first", b"second")] == [b"first", b"first"]
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0]


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    DiskCache(tmp_path).get("key", lambda: b"planted")
    tmp_path.chmod(0o777)
    assert DiskCache(tmp_path).get("key", lambda: b"own") == b"own"
    DiskCache(tmp_path).get("other", lambda: b"own")
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x[:20]])
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    cache = DiskCache(tmp_path)
    cache.get("key", lambda: b"code")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.get("key", lambda code=code: code) for code in (b"again", b"unused")] == [b"again", b"again"]


def test_an_entry_under_another_name_is_not_taken(tmp_path):
    cache = DiskCache(tmp_path)
    for key in "ab":
        cache.get(key, key.encode)
    first, second = tmp_path.iterdir()
    second.write_bytes(first.read_bytes())
    assert [cache.get(key, key.encode) for key in "ab"] == [b"a", b"b"]


def test_a_folder_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):  # permissions would not stop root
        raise OSError(30, "Read-only file system")

    cache = DiskCache(tmp_path)
    cache.get("old", lambda: b"kept")
    monkeypatch.setattr(disk_cache.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert [cache.get(key, lambda: b"made") for key in ("old", "new")] == [b"kept", b"made"]
    assert DiskCache(next(tmp_path.iterdir()) / "below a file").get("old", lambda: b"made") == b"made"


def test_caches_that_share_a_folder_keep_it_bounded_and_never_see_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 200_000)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_TRIM", 1)

    def use(seed):
        cache = DiskCache(tmp_path)
        for number in np.random.default_rng(seed).integers(30, size=100).tolist():
            assert cache.get(str(number), lambda number=number: bytes([number]) * 20_000) == bytes([number]) * 20_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    DiskCache(tmp_path).get("last", lambda: b"")
    assert 0 < math.fsum(path.stat().st_size for path in tmp_path.iterdir()) <= 200_000
