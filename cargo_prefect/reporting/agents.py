"""An agent's plan, gate and deployment."""

from cargo_prefect.agents.events import Deployed, Event, GateReport, Plan
from cargo_prefect.markup import agent_link, count, credits, listing, page, sample_size, table
from cargo_prefect.reporting.artifacts import Artifact
from cargo_prefect.reporting.events import emit


def show_plan(plan: Plan) -> None:
    model = f", on {plan.model}" if plan.model else ""
    headline = f"{count(len(plan.changes), 'change')}{model}."
    Artifact(plan.agent_name, "plan").show(lambda: (headline, listing(str(plan))))


def show_event(event: Event) -> None:
    """Report an event of an apply in Prefect.

    A plan with no changes is left out, since flows apply their spec on every run.
    """
    if isinstance(event, Plan) and event.has_changes:
        show_plan(event)
    elif isinstance(event, GateReport):
        _show_gate(event)
    elif isinstance(event, Deployed):
        _show_release(event)


def _show_gate(gate: GateReport) -> None:
    rows = [(case.name, case.failure or "Passed", credits(case.credits)) for case in gate.cases]
    name, passed = gate.agent_name, sum(case.passed for case in gate.cases)
    headline = f"{'Passed' if gate.passed else 'Failed'}: {gate.scores()}."
    labelled = gate.evaluation.page(sample=sample_size()) if gate.evaluation else ""
    Artifact(name, "gate").show(
        lambda: (headline, page(table(["Case", "Result", "Credits"], rows), labelled))
    )
    if not gate.passed:
        emit(
            "agent.gate-failed",
            "agent",
            name,
            agent=name,
            cases=len(rows),
            passed=passed,
            accuracy=gate.accuracy,
        )


def _show_release(deployed: Deployed) -> None:
    agent, release = deployed.agent, deployed.agent.live_release()
    diff = "\n".join(map(str, deployed.changes))
    restoring = f", restoring {deployed.rolled_back_to}" if deployed.rolled_back_to else ""
    headline = f"Release {release.version or release.uuid} is live{restoring}."
    Artifact(agent.name, "release").show(
        lambda: (headline, page(agent_link(agent.name, agent.url), diff and listing(diff)))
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
