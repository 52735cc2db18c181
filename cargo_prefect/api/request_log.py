"""What is logged of requests: a debug line for each, and a warning when one has to be repeated.

A line holds the method, the path and the status or kind of failure. It never holds a header, a query, a body
or the text of Cargo's error, since any of those can quote a secret or a record.
"""

import logging
import time

logger = logging.getLogger("prefect.cargo")
"""The package's one logger. It is under Prefect's, so that `PREFECT_LOGGING_LEVEL` applies to it."""

QUIET_SECONDS = 30.0


class RequestLog:
    """One client's log. In an outage all requests fail, so it warns at most once in `QUIET_SECONDS`."""

    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._unmentioned = 0

    def finished(self, what: str, outcome: int | str, started: float) -> None:
        """Log one try of a request, which began at the monotonic time `started`."""
        logger.debug("%s: %s in %.0f ms", what, outcome, 1000 * (time.monotonic() - started))

    def failed(self, cause: str, *, retrying: bool) -> None:
        """Warn that a request is being repeated, or that it cannot be since its outcome is unknown."""
        if (now := time.monotonic()) < self._quiet_until:
            self._unmentioned += 1
            return
        step = "Trying again." if retrying else "It may have been acted on, so it is not simply repeated."
        others = f" Other failed tries since the last warning: {self._unmentioned:,}."
        logger.warning("%s %s%s", cause, step, others if self._unmentioned else "")
        self._quiet_until, self._unmentioned = now + QUIET_SECONDS, 0
