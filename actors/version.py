"""The version of eagre. A device refuses a program of another one."""

__version__ = "0.1.0"
