"""Testing a candidate release on its gate's labelled table, as an evaluation with one candidate."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator
from dataclasses import replace

from cargo_prefect.agents.candidates import candidate_of
from cargo_prefect.agents.desired import DesiredAgent
from cargo_prefect.agents.events import Notice, OnEvent, emit
from cargo_prefect.agents.gate_hooks import WatchJob
from cargo_prefect.agents.spec import AgentSpec, Gate
from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError, EvaluationError, InputError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.batch.options import Hooks
from cargo_prefect.evaluation.cleanup import remove_abandoned
from cargo_prefect.evaluation.labelled import read_labelled
from cargo_prefect.evaluation.options import Candidate, Evaluation
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.evaluation.runner import evaluate

_CANDIDATE = "new release"


class GateTable:
    """The table of a spec's gate. Its answers are kept in a job, so an unchanged candidate pays once."""

    def __init__(self, spec: AgentSpec, settle: float = SETTLE) -> None:
        self._gate = gate = Gate.of(spec.gate)
        is_path = isinstance(gate.table, str | os.PathLike) and "://" not in str(gate.table)
        self._evaluation = Evaluation(
            spec.locate(gate.table) if is_path else gate.table,
            prompt=gate.prompt,
            job=f"gate of {spec.name}"[:200],
            expected=gate.expected,
            sample=gate.sample,
            max_credits=gate.max_credits,
            record_timeout=gate.timeout,
            settle=settle,
            # Or one outage would fail these settings for good.
            retry_failed=True,
        )

    def command(self) -> str:
        """The command that writes the wrong rows to a file, reusing the answers in the gate's job."""
        expected, options = self._gate.expected or {}, ["--job", self._evaluation.job]
        for label in [expected] if isinstance(expected, str) else map("=".join, expected.items()):
            options += ["--expected", label]
        if self._gate.sample:
            options += ["--sample", str(self._gate.sample)]
        options += ["--wrong-to", "wrong.csv"]
        return f"cargo-prefect eval TABLE --agent SPEC --prompt PROMPT {shlex.join(options)}"

    async def count_rows(self, client: CargoClient, desired: DesiredAgent) -> int:
        """Check the table against a release, for free. Returns how many of its rows would be asked."""
        try:
            candidate = await self._candidate(client, desired, Hooks())
            return len((await asyncio.to_thread(read_labelled, self._evaluation, [candidate])).rows)
        except InputError as error:
            raise InputError(f"The gate's table: {error}") from None

    async def evaluate(
        self, client: CargoClient, desired: DesiredAgent, on_event: OnEvent | None, watch: WatchJob | None
    ) -> EvaluationReport:
        """Ask the rows of a release whose files are stored."""
        request = self._evaluation.as_batch(agent=desired.spec.name)
        try:
            async with watch(request) if watch else _with_notices(on_event) as hooks:
                candidate = await self._candidate(client, desired, hooks)
                hooks = replace(hooks, keeps_invalid=True)
                return await evaluate(client, self._evaluation, desired.spec.name, [candidate], hooks)
        except EvaluationError as error:
            raise EvaluationError(f"Nothing was deployed. {error}", report=error.report) from None

    async def remove_abandoned(
        self, client: CargoClient, agents: list[Agent], on_event: OnEvent | None
    ) -> None:
        """Remove the scratch agents among `agents` that killed runs left long ago."""
        with contextlib.suppress(CargoError):
            async with _with_notices(on_event) as hooks:
                await remove_abandoned(client, agents, self._evaluation.as_batch(), hooks)

    async def _candidate(self, client: CargoClient, desired: DesiredAgent, hooks: Hooks) -> Candidate:
        gate = self._gate
        return await candidate_of(client, desired, _CANDIDATE, gate.prompt, hooks, may_write=gate.actions)


@contextlib.asynccontextmanager
async def _with_notices(on_event: OnEvent | None) -> AsyncIterator[Hooks]:
    """Hooks whose notices become an apply's events."""
    async with contextlib.AsyncExitStack() as stack:

        def notice(text: str) -> None:
            sending = asyncio.ensure_future(emit(on_event, Notice(text=text)))
            stack.push_async_callback(asyncio.wait, [sending])

        yield Hooks(notice=notice)
