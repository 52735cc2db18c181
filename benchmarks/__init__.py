"""Benchmarks against the emulator, on loopback. Run them with `make bench`."""
