"""Talking to an agent: sending once, waiting, and reading its answer."""
