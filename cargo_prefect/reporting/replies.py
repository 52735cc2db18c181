"""Single messages. A flow run has one artifact for each agent, however many it sends."""

import threading
from collections import Counter
from typing import Any

from cachetools import LRUCache
from prefect.utilities.context import get_task_and_flow_run_ids

from cargo_prefect.api.errors import CargoError
from cargo_prefect.chat.handle import MessageHandle
from cargo_prefect.chat.wait import Reply
from cargo_prefect.markup import agent_link, cost, count, first_rows, page, plain, sample_size, section, table
from cargo_prefect.reporting.artifacts import Artifact
from cargo_prefect.reporting.events import emit

_KEPT = 100
_lock = threading.Lock()


class ReplyTally:
    def __init__(self, agent: str, url: str) -> None:
        self._url = url
        self._agent = agent
        self._artifact = Artifact(agent, "replies", whole_flow=True)
        self._costs: dict[str, float | None] = {}
        self._failures: dict[str, str] = {}
        self._answers: dict[str, str] = {}

    def add(self, handle: MessageHandle, outcome: Reply | CargoError, credits: float | None) -> None:
        """Count a reply by its question, so that a message which a retry finds again counts once."""
        question = handle.question_uuid
        with _lock:
            self._costs[question] = credits
            if isinstance(outcome, CargoError):
                self._failures[question] = plain(str(outcome).split(f"{handle.chat_uuid}: ")[-1])
            else:
                self._failures.pop(question, None)
                if len(self._answers) < _KEPT:
                    self._answers[question] = plain(outcome.text, 500)
        self._artifact.show(self._render, wait=False)
        if isinstance(outcome, CargoError):
            facts = {"agent": self._agent, "chat": handle.chat_uuid, "error": type(outcome).__name__}
            emit("message.failed", "agent", self._agent, **facts)

    def _render(self) -> tuple[str, str]:
        with _lock:
            costs, causes = list(self._costs.values()), Counter(self._failures.values())
            answers = [[text] for text in self._answers.values()][: sample_size()]
        spent = cost(sum(filter(None, costs)), costs.count(None))
        return f"{count(len(costs), 'message')}, {causes.total():,} failed, {spent}.", page(
            agent_link(self._agent, self._url),
            section(
                "Failures by cause", first_rows(["Cause", "Messages"], causes.most_common(), 10, "the log")
            ),
            table(["Sample of answers"], answers, 500),
        )


_tallies: LRUCache[tuple[Any, str], ReplyTally] = LRUCache(100)


def tally_for(handle: MessageHandle) -> ReplyTally:
    """This run's tally for the handle's agent."""
    task_run, flow_run = get_task_and_flow_run_ids()
    key = flow_run or task_run, handle.agent_url
    with _lock:
        if key not in _tallies:
            _tallies[key] = ReplyTally(handle.agent_name, handle.agent_url)
        return _tallies[key]
