"""Every 15 minutes: collect what a long-lived monitoring chat has found."""

from typing import Literal

from prefect import flow

from cargo_prefect import CargoCredentials, HeartbeatResult
from cargo_prefect.tasks import apply_agent, watch_heartbeat


@flow(name="account-monitor")
def heartbeat(
    action: Literal["watch", "stop", "start"] = "watch",
    name: str = "key-accounts",
    folder: str = "output/heartbeat",
    spec: str = "blocks/agents/monitor.yaml",
    credentials: str = "cargo",
) -> HeartbeatResult:
    """Keep one monitoring chat alive, collect its new replies, and emit an event for each finding.

    Cargo wakes the chat, and bills for it, even while this schedule is paused. Run with `stop` to end that.

    Args:
        action: stop deletes the chat, and later runs start no other until one is run with start.
        name: Names the monitor. Runs with the same name share one chat.
        folder: Where the replies are kept, one file for each chat.
        spec: Path of the agent's spec.
        credentials: Name of the Cargo Credentials block.
    """
    cargo = CargoCredentials.load(credentials)
    # Stopping needs no agent, so a broken spec cannot stand in its way.
    agent = name if action == "stop" else apply_agent(cargo, spec)
    return watch_heartbeat(
        cargo,
        agent,
        "Start watching the accounts on the watch list. Report only what happened in the last hour.",
        name=name,
        to=folder,
        is_finding=lambda reply: reply.data["findings"],
        action=action,
    )
