"""Telling whether a journal has all that its own runs have sent, since it may have been put back in time."""

import math
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from cargo_prefect.batch.journal import send_marks
from cargo_prefect.batch.journal.database import Database


class RollbackWatch:
    """Which of a journal's unfinished runs it can be trusted for.

    A run cannot beat in a journal that has lost any of its commits. So a beat that came after this watch
    began shows that nothing was lost before then.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._since = math.inf
        self._server_started_at: datetime | None = None

    def begin(self, connection: sa.Connection) -> None:
        """Trust only the beats that come from now on."""
        self._since = self._database.now(connection)
        self._server_started_at = self._database.server_started_at(connection)

    def has_all_sends(self, connection: sa.Connection, run: Any) -> bool | None:
        """Whether the journal has all that one of its own runs has sent, or None if nothing shows that."""
        if (sent_at := send_marks.last_send(run.id)) is not None:
            return bool(sent_at <= run.seen_at)
        # Whoever ends another run has made this check. One of format 1 leaves no sign either way.
        if run.ended or run.journal is None:
            return True
        if self._database.server_started_at(connection) != self._server_started_at:
            self.begin(connection)
        return True if run.seen_at >= self._since else None
