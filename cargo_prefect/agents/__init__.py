"""Agents as code: a spec, its plan, and applying it. Nothing here imports Prefect."""

from cargo_prefect.agents.apply import apply_agent, plan_agent
from cargo_prefect.agents.deploy import deploy_agent, rollback_agent
from cargo_prefect.agents.diff import Change
from cargo_prefect.agents.drafting import attach_knowledge, create_agent_from_template
from cargo_prefect.agents.events import CaseResult, Deployed, Event, GateReport, Notice, Plan
from cargo_prefect.agents.spec import (
    AgentSpec,
    Case,
    Evaluator,
    Gate,
    Harness,
    Heartbeat,
    Icon,
    Knowledge,
    SuggestedAction,
    Trigger,
)
from cargo_prefect.api.parts import Action, Capability, DataResource, McpClient, SecretRef

__all__ = [
    "Action",
    "AgentSpec",
    "Capability",
    "Case",
    "CaseResult",
    "Change",
    "DataResource",
    "Deployed",
    "Evaluator",
    "Event",
    "Gate",
    "GateReport",
    "Harness",
    "Heartbeat",
    "Icon",
    "Knowledge",
    "McpClient",
    "Notice",
    "Plan",
    "SecretRef",
    "SuggestedAction",
    "Trigger",
    "apply_agent",
    "attach_knowledge",
    "create_agent_from_template",
    "deploy_agent",
    "plan_agent",
    "rollback_agent",
]
