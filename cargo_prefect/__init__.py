"""Run Cargo's hosted AI agents from Prefect 3, and pay for each record once."""

import importlib
from typing import TYPE_CHECKING, Any

from cargo_prefect.version import __version__ as __version__

if TYPE_CHECKING:
    from cargo_prefect.agents import AgentSpec, Plan
    from cargo_prefect.api.agents import Agent
    from cargo_prefect.api.client import CargoClient
    from cargo_prefect.api.errors import BatchError, CargoError, EvaluationError, InputError
    from cargo_prefect.batch.estimate import Estimate
    from cargo_prefect.batch.layout import FAILURES
    from cargo_prefect.batch.options import Budget, Packing
    from cargo_prefect.batch.packing.audit import Audit
    from cargo_prefect.batch.result import BatchResult
    from cargo_prefect.blocks import CargoAgent, CargoCredentials
    from cargo_prefect.chat.handle import MessageHandle
    from cargo_prefect.chat.heartbeat import HeartbeatResult
    from cargo_prefect.chat.wait import Reply
    from cargo_prefect.evaluation.report import EvaluationReport
    from cargo_prefect.records import Query, Table
    from cargo_prefect.tasks.approval import approve_spend
    from cargo_prefect.tasks.folders import ResultsFolder
    from cargo_prefect.tasks.history import RunHistory

__all__ = [
    "FAILURES",
    "Agent",
    "AgentSpec",
    "Audit",
    "BatchError",
    "BatchResult",
    "Budget",
    "CargoAgent",
    "CargoClient",
    "CargoCredentials",
    "CargoError",
    "Estimate",
    "EvaluationError",
    "EvaluationReport",
    "HeartbeatResult",
    "InputError",
    "MessageHandle",
    "Packing",
    "Plan",
    "Query",
    "Reply",
    "ResultsFolder",
    "RunHistory",
    "Table",
    "approve_spend",
]

# Imported on first use, so that the command line does not pay for Prefect.
_HOMES = {
    "agents": ("AgentSpec", "Plan"),
    "api.agents": ("Agent",),
    "api.client": ("CargoClient",),
    "api.errors": ("BatchError", "CargoError", "EvaluationError", "InputError"),
    "batch.result": ("BatchResult",),
    "batch.layout": ("FAILURES",),
    "batch.options": ("Budget", "Packing"),
    "batch.packing.audit": ("Audit",),
    "batch.estimate": ("Estimate",),
    "blocks": ("CargoAgent", "CargoCredentials"),
    "chat.handle": ("MessageHandle",),
    "chat.heartbeat": ("HeartbeatResult",),
    "chat.wait": ("Reply",),
    "evaluation.report": ("EvaluationReport",),
    "records": ("Query", "Table"),
    "tasks.approval": ("approve_spend",),
    "tasks.folders": ("ResultsFolder",),
    "tasks.history": ("RunHistory",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
