"""Server-side batches: one action run over many records, with its runs and exports."""

import asyncio
import contextlib
import csv
import gzip
import io
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from pydantic.alias_generators import to_snake

from cargo_prefect.api.base import JSON, Model, Resource, payload, segment
from cargo_prefect.api.connections import Guard
from cargo_prefect.api.errors import (
    APIError,
    AuthenticationError,
    InputError,
    NotFoundError,
    OutcomeUnknownError,
    ProtocolError,
    ReplyTimeoutError,
    near_matches,
)
from cargo_prefect.api.polling import (
    Polling,
    batch_pause,
)
from cargo_prefect.api.retry import retrying

FINAL_STATUSES = ("success", "error", "cancelled", "skipped")
RECORD_FEE = 0.01
EXPORT_PAGE = 10_000

_RUNS_AT_ONCE = 32
_KINDS = {"toolUuid": "tool", "agentUuid": "agent", "integrationSlug": "connector", "actionSlug": "native"}
_ACTION_FIELDS = (
    *("kind", "tool_uuid", "agent_uuid", "release_uuid", "template_slug", "wait_until_finished"),
    *("integration_slug", "connector_uuid", "action_slug", "config", "retry"),
)


class Batch(Model):
    """One action run over many records on Cargo's servers.

    Attributes:
        uuid: Its id.
        workflow_uuid: The workflow that Cargo runs for each record.
        status: Where it stands. `success` means that it has ended, and it may still hold failed runs.
        error_message: Why the batch as a whole failed.
        nodes: The workflow's steps, in Cargo's form.
        runs_count: How many runs it has, one for each record.
        executed_runs_count: How many of them have ended.
        failed_runs_count: How many of them failed.
        credits_used_count: What it has cost so far, if Cargo says.
        created_at: When it was created.
        finished_at: When it ended, or None while it runs.
    """

    uuid: str
    workflow_uuid: str
    status: str
    error_message: str | None = None
    nodes: list[JSON] | None = None
    runs_count: int = 0
    executed_runs_count: int = 0
    failed_runs_count: int = 0
    credits_used_count: float | None = None
    created_at: datetime
    finished_at: datetime | None = None

    @property
    def is_final(self) -> bool:
        return self.status in FINAL_STATUSES or self.finished_at is not None


class Run(Model):
    """One record's run within a batch, without its input and output.

    Attributes:
        uuid: Its id, for `get_run`.
        status: Where it stands, such as `success` or `error`.
        error_message: Why it failed.
        executions: The steps that it took, in Cargo's form.
    """

    uuid: str
    status: str
    error_message: str | None = None
    executions: list[JSON] = []


class RunResult(Model):
    """The outcome of one record of a batch.

    Attributes:
        uuid: The run's id.
        status: Where it stands, such as `success` or `error`.
        error_message: Why it failed.
        input: What the action was given. Match results to records by this, since their order means
            nothing.
        output: What the action returned.
    """

    uuid: str
    status: str
    error_message: str | None = None
    input: Any = None
    output: Any = None


class Batches(Resource):
    async def start_batch(self, action: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> Batch:
        """Run an agent, tool or connector action over records. This spends, and is never repeated.

        Args:
            action: `{"tool_uuid": …}`, `{"agent_uuid": …}` or `{"integration_slug": …, "action_slug": …}`.
                Cargo would drop its `config`, so those inputs are copied into each record that lacks them.
            records: The action's inputs, one mapping for each run.
        """
        target = _target(action)
        shared = target.pop("config", None)
        rows = [{**shared, **record} for record in records] if shared else list(records)
        if not rows:
            raise InputError("A batch needs at least one record.")
        return await self.submit_batch(target, rows)

    async def submit_batch(
        self, action: JSON, records: Sequence[Mapping[str, Any]], guard: Guard | None = None
    ) -> Batch:
        """Start a batch whose `action` is already in Cargo's spelling.

        Args:
            action: The action, with camelCase keys and its `kind`.
            records: The action's inputs, one mapping for each run.
            guard: Called just before the request goes out. It raises to hold the request back.
        """
        body = {"action": {**action, "config": {}}, "records": records}
        try:
            return await self._one(
                Batch, "batch", "POST", "orchestration/actions/execute-batch", body=body, guard=guard
            )
        except ProtocolError as error:
            raise OutcomeUnknownError(str(error)) from None

    async def get_batch(self, uuid: str) -> Batch:
        """One batch, as it stands. A batch whose status is `success` can hold failed runs.

        Args:
            uuid: The batch's uuid, from `start_batch` or `list_batches`.
        """
        return await self._one(Batch, "batch", "GET", f"orchestration/batches/{segment(uuid)}")

    async def list_batches(self, *, statuses: Sequence[str] | None = None) -> list[Batch]:
        """List the workspace's batches.

        Args:
            statuses: Only those with one of these statuses, such as `success`, `error` or `cancelled`.
        """
        return [batch async for batch in self.iter_batches(payload(statuses=statuses))]

    async def iter_batches(self, filters: JSON) -> AsyncIterator[Batch]:
        """Yield the batches that match, a page at a time.

        Args:
            filters: The query, in Cargo's spelling.
        """
        async for item in self._pages("batches", "GET", "orchestration/batches/list", filters):
            yield Batch.parse(item)

    async def wait_for_batch(self, uuid: str, *, timeout: float = 3600) -> Batch:
        """Poll until the batch has ended. After a timeout it goes on running.

        Args:
            uuid: The batch's uuid.
            timeout: Seconds to wait before `ReplyTimeoutError` is raised.
        """
        async for _ in Polling(timeout, batch_pause):
            if (batch := await self.get_batch(uuid)).is_final:
                return batch
        raise ReplyTimeoutError(f"Batch {uuid} is still {batch.status} after {timeout:g} s.")

    async def cancel_batch(self, uuid: str) -> None:
        """Stop a batch. One that has already ended is left as it is.

        Args:
            uuid: The batch's uuid, from `start_batch` or `list_batches`.
        """
        try:
            await self.request("POST", f"orchestration/batches/{segment(uuid)}/cancel", safe=True)
        except APIError as error:
            if error.reason != "batchAlreadyFinished":
                raise

    async def get_batch_results(self, uuid: str) -> list[RunResult]:
        """Read each run's input and output, with JSON types.

        Args:
            uuid: The batch's uuid. Cargo's export can lag behind a batch that has only just ended.
        """
        batch = await self.get_batch(uuid)
        if (rows := await self.export_runs(batch)) is None:
            return await self.fetch_runs([run.uuid async for run in self.iter_runs(batch)])
        return [_result(row) for row in rows]

    async def export_runs(self, batch: Batch) -> list[JSON] | None:
        """The rows of Cargo's JSON export, unmodelled since there can be very many. None if it refuses.

        Args:
            batch: The batch whose runs to export.
        """
        rows: dict[str, JSON] = {}
        for offset in range(0, max(batch.runs_count, 1), EXPORT_PAGE):
            body = payload(
                workflow_uuid=batch.workflow_uuid,
                batch_uuid=batch.uuid,
                format="json",
                limit=EXPORT_PAGE,
                offset=offset,
            )
            try:
                page = await self._export("orchestration/runs/download-outputs", body, json.loads)
            except AuthenticationError:
                raise
            except APIError as error:
                if error.reason != "noRunsFound":
                    return None
                break
            rows.update((row["_uuid"], row) for row in page)
        return list(rows.values())

    async def download_batch(self, uuid: str) -> list[dict[str, str]]:
        """A finished batch's CSV export: the input columns, extra ones included, and the outputs as text.

        Args:
            uuid: The uuid of a batch that has ended.
        """
        return await self._export(f"orchestration/batches/{segment(uuid)}/download", {}, _read_csv)

    async def list_runs(self, batch_uuid: str) -> list[Run]:
        """List a batch's runs, without their inputs and outputs.

        Args:
            batch_uuid: The batch's uuid. For all inputs and outputs at once, use `get_batch_results`.
        """
        return [run async for run in self.iter_runs(await self.get_batch(batch_uuid))]

    async def iter_runs(self, batch: Batch) -> AsyncIterator[Run]:
        """Yield a batch's runs, a page at a time.

        Args:
            batch: The batch that they belong to.
        """
        filters = payload(workflow_uuid=batch.workflow_uuid, batch_uuid=batch.uuid)
        async for item in self._pages("runs", "POST", "orchestration/runs/list", filters):
            yield Run.parse(item)

    async def get_run(self, uuid: str) -> RunResult:
        """Read one run's input and output.

        Args:
            uuid: The run's uuid, from `list_runs`.
        """
        reply = await self.request("GET", f"orchestration/runs/{segment(uuid)}", expect="run")
        run = Run.parse(reply["run"])
        return RunResult(
            uuid=run.uuid,
            status=run.status,
            error_message=run.error_message,
            input=(reply.get("runComputedConfigs") or {}).get("action"),
            output=(reply.get("runContext") or {}).get("action"),
        )

    async def fetch_runs(self, uuids: Sequence[str]) -> list[RunResult]:
        """The inputs and outputs of those runs that exist, at one request each.

        Args:
            uuids: The runs' uuids. The results come in any order.
        """
        results, waiting = [], iter(uuids)

        async def fetch() -> None:
            for uuid in waiting:
                with contextlib.suppress(NotFoundError):
                    results.append(await self.get_run(uuid))

        fetchers = [asyncio.create_task(fetch()) for _ in range(_RUNS_AT_ONCE)]
        try:
            await asyncio.gather(*fetchers)
        finally:
            for fetcher in fetchers:
                fetcher.cancel()
        return results

    async def _export[T](self, path: str, body: JSON, read: Callable[[bytes], T]) -> T:
        async def attempt() -> T:
            # The address is short-lived, so each attempt asks for a new one.
            reply = await self.request("POST", path, body=body, safe=True, expect="url")
            content = await self.download(reply["url"])
            try:
                return read(gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content)
            except ValueError, OSError, EOFError, csv.Error:
                raise OutcomeUnknownError("Cargo's export is garbled.") from None

        def warn(error: BaseException) -> None:
            self._log.failed("Cargo's export of a batch could not be read.", retrying=True)

        return await retrying(attempt, safe=True, patience=self._patience, on_retry=warn)


def _target(action: Mapping[str, Any]) -> JSON:
    """`action` in Cargo's spelling, with its kind. Cargo might drop a misspelt key without a word."""
    for key in action:
        if to_snake(key) not in _ACTION_FIELDS:
            raise InputError(f"An action has no field {key!r}.{near_matches(key, _ACTION_FIELDS)}")
    target = payload(**{to_snake(key): value for key, value in action.items()})
    kind = target.get("kind") or next((kind for key, kind in _KINDS.items() if key in target), None)
    if kind is None:
        raise InputError(
            "An action needs a tool_uuid, an agent_uuid, or an integration_slug and action_slug."
        )
    return {**target, "kind": kind}


def _result(row: JSON) -> RunResult:
    return RunResult(
        uuid=row["_uuid"],
        status=row["_status"],
        error_message=row.get("_error_message") or None,
        input=row.get("input"),
        output=row.get("output"),
    )


def _read_csv(content: bytes) -> list[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
