"""Run Cargo's hosted AI agents from Prefect 3, and pay for each record once.

The imports are lazy, so that the command line does not wait for Prefect.
"""

from cargo_prefect.version import __version__ as __version__
lazy from cargo_prefect.agents import AgentSpec, Plan
lazy from cargo_prefect.api.agents import Agent
lazy from cargo_prefect.api.client import CargoClient
lazy from cargo_prefect.api.errors import BatchError, CargoError, EvaluationError, InputError
lazy from cargo_prefect.batch.estimate import Estimate
lazy from cargo_prefect.batch.layout import FAILURES
lazy from cargo_prefect.batch.options import Budget, Packing
lazy from cargo_prefect.batch.packing.audit import Audit
lazy from cargo_prefect.batch.result import BatchResult
lazy from cargo_prefect.blocks import CargoAgent, CargoCredentials
lazy from cargo_prefect.chat.handle import MessageHandle
lazy from cargo_prefect.chat.heartbeat import HeartbeatResult
lazy from cargo_prefect.chat.wait import Reply
lazy from cargo_prefect.evaluation.report import EvaluationReport
lazy from cargo_prefect.records import Query, Table
lazy from cargo_prefect.tasks.approval import approve_spend
lazy from cargo_prefect.tasks.folders import ResultsFolder
lazy from cargo_prefect.tasks.history import RunHistory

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
