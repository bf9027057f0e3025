"""Discrete Fourier transforms: the Array API's extension."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from eagre.engine.frontend.suggestions import missing as _missing
from eagre.engine.ops.fourier import (
    fft,
    fftfreq,
    fftn,
    fftshift,
    hfft,
    ifft,
    ifftn,
    ifftshift,
    ihfft,
    irfft,
    irfftn,
    rfft,
    rfftfreq,
    rfftn,
)

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _missing(__name__, name)
