"""Turns a loop into machine code for this processor. Only the compiler's thread imports and calls this."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding

from eagre.devices.backends.compiler import llvm_driver
from eagre.devices.backends.compiler.cpu import Functions
from eagre.devices.backends.compiler.disk_cache import DiskCache
from eagre.devices.backends.compiler.llvm_source import NAME, llvm_source
from eagre.devices.backends.compiler.loops import Structure

_BYTES, _WORD = ctypes.c_char_p, ctypes.c_ssize_t

binding.initialize_native_target()
binding.initialize_native_asmprinter()
binding.set_option("eagre", "-disable-lsr")  # that pass takes two thirds of the time, and these loops gain nothing
_PROCESSOR, _FEATURES = binding.get_host_cpu_name(), binding.get_host_cpu_features()
_VECTOR_BYTES = 64 if _FEATURES.get("avx512bw") else 32 if _FEATURES.get("avx2") else 16
_OPTIONS = {"opt": 2, "reloc": "static", "codemodel": "large"}  # the linker may put code and constants far apart
_TARGET = f"{binding.llvm_version_info} {_OPTIONS} {binding.get_process_triple()} {_PROCESSOR} {_FEATURES.flatten()}\n"


def _machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(_PROCESSOR, _FEATURES.flatten(), **_OPTIONS)


_MACHINE, _LINKER = _machine(), binding.create_lljit_compiler(_machine())
_libraries = itertools.count()


def _object_code(source: str) -> bytes:
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = _MACHINE.triple, str(_MACHINE.target_data)
        module.verify()
        return _MACHINE.emit_object(module)


def _linked(source: str, name: str, parameters: Sequence[Any], cache: DiskCache) -> Any:
    """A function that releases the GIL. Its code is unloaded when it is dropped."""
    code = cache.get(_TARGET + source, lambda: _object_code(source))
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
    library = builder.link(_LINKER, f"library {next(_libraries)}")
    function: Any = ctypes.CFUNCTYPE(None, *parameters)(library[name])
    function.library = library
    return function


def builder(cache: DiskCache) -> Callable[[Structure], Functions]:
    parameters = _BYTES, _BYTES, _WORD, ctypes.c_void_p, _WORD, _WORD
    drive = _linked(llvm_driver.SOURCE, llvm_driver.NAME, parameters, cache)

    def build(structure: Structure) -> Functions:
        loop = _linked(llvm_source(structure, _VECTOR_BYTES), NAME, [_BYTES] * 4 + [_WORD] * 5, cache)
        return Functions(loop, loop.library[NAME], drive)

    return build
