"""Devices, precision, threads, distributed processes, file I/O and console output."""
