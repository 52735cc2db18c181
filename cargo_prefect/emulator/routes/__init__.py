"""Importing this package fills the table of routes."""

from . import agents, batches, chats, content, extras, workspace

__all__ = ["agents", "batches", "chats", "content", "extras", "workspace"]
