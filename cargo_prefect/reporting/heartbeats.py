"""What one look at a monitor found."""

from cargo_prefect.api.agents import Agent
from cargo_prefect.chat.heartbeat import HeartbeatResult
from cargo_prefect.markup import agent_link, page, table
from cargo_prefect.reporting.artifacts import Artifact, sample_size
from cargo_prefect.reporting.events import emit


def show_heartbeat(name: str, result: HeartbeatResult, findings: set[str], agent: Agent | None) -> None:
    for chat, reason in result.ended.items():
        emit("heartbeat.ended", "monitor", name, monitor=name, chat=chat, reason=reason)
    if result.started:
        emit("heartbeat.started", "monitor", name, monitor=name, chat=result.chat_uuid)

    def render() -> tuple[str, str]:
        replies = sorted(result.replies, key=lambda reply: reply.message_uuid not in findings)
        rows = [
            (
                f"{reply.created_at:%Y-%m-%d %H:%M}",
                "Failed" if reply.error else "Finding" if reply.message_uuid in findings else "Reply",
                reply.error or reply.text,
            )
            for reply in replies[: sample_size()]
        ]
        link = agent_link(agent.name, agent.url) if agent else ""
        headline = f"Findings: {len(findings):,}. {result.summary()}"
        return headline, page(link, table(["Time (UTC)", "Kind", "Text"], rows, 1000))

    if result.replies or result.ended or result.started:
        Artifact(name, "heartbeat").show(render)
