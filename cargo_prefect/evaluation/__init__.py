"""Measuring how often agents are right on labelled rows, and at what price."""
