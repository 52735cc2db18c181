"""What one look at a monitor found."""

from collections.abc import Mapping
from typing import Any

from cargo_prefect.api.agents import Agent
from cargo_prefect.chat.heartbeat import HeartbeatResult
from cargo_prefect.chat.wait import Reply
from cargo_prefect.markup import agent_link, cost, credits, first_rows, page, readable, sample_size, section
from cargo_prefect.reporting.artifacts import Artifact
from cargo_prefect.reporting.events import emit

_FINDING_COLUMNS = 4
_WHOLE = "the task's result, and in its folder if it has one"

Findings = Mapping[str, object]
"""What `is_finding` returned, by the uuid of each reply that has a finding."""


def headline(result: HeartbeatResult, findings: Findings) -> str:
    costs = [reply.credits for reply in result.replies]
    paid = f" The replies cost {cost(sum(filter(None, costs)), costs.count(None))}." if costs else ""
    return f"Findings: {len(_items(result, findings)):,}. {result.summary()}{paid}"


def show_heartbeat(name: str, result: HeartbeatResult, findings: Findings, agent: Agent | None) -> None:
    for chat, reason in result.ended.items():
        emit("heartbeat.ended", "monitor", name, monitor=name, chat=chat, reason=reason)
    if result.started:
        emit("heartbeat.started", "monitor", name, monitor=name, chat=result.chat_uuid)

    def render() -> tuple[str, str]:
        return headline(result, findings), page(
            agent_link(agent.name, agent.url) if agent else "",
            section("Findings", _findings_table(result, findings)),
            section("Replies", _replies_table(result, findings)),
        )

    if result.replies or result.ended or result.started:
        Artifact(name, "heartbeat").show(render)


def _items(result: HeartbeatResult, findings: Findings) -> list[tuple[Reply, Mapping[str, Any]]]:
    """Each finding's fields, with its reply. A reply has several if `is_finding` returned a list of dicts."""
    items: list[tuple[Reply, Mapping[str, Any]]] = []
    for reply in result.replies:
        found = findings.get(reply.message_uuid)
        if isinstance(found, list) and all(isinstance(each, Mapping) for each in found):
            items += [(reply, each) for each in found]
        elif found is not None:
            items.append((reply, reply.data if isinstance(reply.data, Mapping) else {"finding": reply.text}))
    return items


def _findings_table(result: HeartbeatResult, findings: Findings) -> str:
    items = _items(result, findings)
    fields = list(dict.fromkeys(field for _, item in items for field in item))[:_FINDING_COLUMNS]
    rows = [[_time(reply), *(readable(item.get(field)) for field in fields)] for reply, item in items]
    columns = [str(field).replace("_", " ").capitalize() for field in fields]
    return first_rows(["Time (UTC)", *columns], rows, 5 * sample_size(), _WHOLE, 1000)


def _replies_table(result: HeartbeatResult, findings: Findings) -> str:
    def outcome(reply: Reply) -> str:
        if reply.error:
            return f"Failed: {reply.error}"
        if reply.message_uuid in findings:
            return "See the findings"
        return readable(reply.text if reply.data is None else reply.data)

    replies = sorted(result.replies, key=lambda reply: not reply.error)
    rows = [(_time(reply), credits(reply.credits), outcome(reply)) for reply in replies]
    return first_rows(["Time (UTC)", "Credits", "Reply"], rows, sample_size(), _WHOLE, 1000)


def _time(reply: Reply) -> str:
    return f"{reply.created_at:%Y-%m-%d %H:%M}"
