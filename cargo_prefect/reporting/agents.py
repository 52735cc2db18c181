"""An agent's plan, gate and deployment."""

from cargo_prefect.agents.events import Deployed, Event, GateReport, Plan
from cargo_prefect.reporting.cards import Card
from cargo_prefect.reporting.events import emit
from cargo_prefect.reporting.markup import agent_link, credits, listing, page, table


def show_plan(plan: Plan) -> None:
    verdict, _, rest = str(plan).partition("\n")
    Card(plan.agent_name, "plan").show(lambda: (verdict, listing(rest or verdict)))


def show_event(event: Event) -> None:
    """A plan with no changes is left out, since flows apply their spec on every run."""
    if isinstance(event, Plan) and event.has_changes:
        show_plan(event)
    elif isinstance(event, GateReport):
        _show_gate(event)
    elif isinstance(event, Deployed):
        _show_release(event)


def _show_gate(gate: GateReport) -> None:
    rows = [(case.name, case.failure or "Passed", credits(case.credits)) for case in gate.cases]
    Card(gate.agent_name, "gate").show(
        lambda: (str(gate).partition("\n")[0], table(["Case", "Result", "Credits"], rows))
    )
    if not gate.passed:
        counts = {"cases": len(gate.cases), "passed": sum(case.passed for case in gate.cases)}
        emit("agent.gate-failed", "agent", gate.agent_name, agent=gate.agent_name, **counts)


def _show_release(deployed: Deployed) -> None:
    agent, release = deployed.agent, deployed.agent.live_release()
    diff = "\n".join(map(str, deployed.changes))
    Card(agent.name, "release").show(
        lambda: (str(deployed), page(agent_link(agent.name, agent.url), diff and listing(diff)))
    )
    emit(
        "agent.deployed",
        "agent",
        agent.name,
        agent=agent.name,
        agent_url=agent.url,
        release=release.uuid,
        version=release.version,
        changed=list(dict.fromkeys(change.field.split(".")[0] for change in deployed.changes)),
        rolled_back_to=deployed.rolled_back_to,
    )
