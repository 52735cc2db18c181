"""Trying a real workspace against everything that this package assumes of Cargo."""
