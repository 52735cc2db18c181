"""A server-side batch, its runs and its exports.

Records and answers are kept compressed, and each run is only an index into a few arrays, so a
million of them fit in tens of megabytes.
"""

import csv
import io
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import inf
from random import Random
from typing import Any

from pydantic_core import from_json, to_json

from .answers import answer_latency
from .samples import draw
from .simulate import NO_CREDITS, AnswerSimulator, SimulatedAnswer, schema_of
from .world import Charge, Json, World, iso, new_uuid

RECORD_CREDITS = 0.01
RUN_PREFIX = 28
"""A run's uuid is this many characters that name its batch, then its index."""

_EXPRESSION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_FINAL = frozenset({"success", "error", "cancelled", "skipped"})


@lru_cache(maxsize=4)
def _unpack(packed: bytes) -> list[list[Any]]:
    rows: list[list[Any]] = from_json(zlib.decompress(packed))
    return rows


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value).decode()


def _csv(rows: list[Json]) -> bytes:
    columns = list({column: None for row in rows for column in row})
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_cell(row.get(column)) for column in columns] for row in rows)])
    return text.getvalue().encode()


def _answer(outcome: SimulatedAnswer, schema: Json | None) -> Any:
    if outcome.data is not None:
        return outcome.data
    try:
        return outcome.text if schema is None else from_json(outcome.text)
    except ValueError:
        return outcome.text


class Batch:
    def __init__(self, world: World, action: Json, release: Json | None, records: list[Json]) -> None:
        self.world, self.action, self.release = world, action, release
        self.uuid, self.run_prefix, self._node_uuid = new_uuid(), new_uuid()[:RUN_PREFIX], new_uuid()
        self.size = len(records)
        self.created = world.now
        self.cancelled = self._cancel_ends = inf
        self.csv_node: str | None = None
        self._finishes, self._credits = array("d"), array("d")
        self._failures: dict[int, tuple[str, str | None]] = {}
        self._simulator = AnswerSimulator(world, release) if release else None
        rows = [self._accept(index, record) for index, record in enumerate(records)]
        self._simulator = None
        self._packed = zlib.compress(to_json(rows), 1)
        self._last_finish = max(self._finishes)
        self._total_credits = sum(self._credits)
        self._billed_count = self.size - self._credits.count(0)

    def _accept(self, index: int, record: Json) -> tuple[Json, str, Any]:
        """Runs and bills one record; returns it with the prompt that the model saw, and the answer."""
        world, quirks, settings = self.world, self.world.quirks, self.world.settings
        schema = None
        if self.release is None:
            prompt = to_json(record).decode()
        else:
            prompt = "" if quirks.ignores_record_prompt else record["prompt"]
            if quirks.evaluates_record_prompts and "{{" in prompt:
                prompt = _EXPRESSION.sub("[evaluated]", prompt)
            output = None if quirks.ignores_record_output else record.get("output")
            schema = schema_of(output if output and output["type"] != "default" else self.release["output"])
        if not world.has_credits:
            outcome = NO_CREDITS
        elif self._simulator:
            outcome = self._simulator.think("" if quirks.record_prompt_only_echoed else prompt, schema)
        else:
            latency = answer_latency(prompt, settings.latency, settings.latency_sigma, settings.seed)
            outcome = SimulatedAnswer("success", data={"emulated": True, "input": record}, latency=latency)
        credits = 0.0 if outcome is NO_CREDITS else outcome.credits + RECORD_CREDITS
        world.spend(credits)
        self._credits.append(credits)
        self._finishes.append(self.created + outcome.latency if outcome.status in _FINAL else inf)
        if outcome.status != "success":
            self._failures[index] = (outcome.status, outcome.error)
        return record, prompt, _answer(outcome, schema)

    def cancel(self) -> None:
        if self.cancelled == inf:
            self.cancelled = self.world.now
            self._cancel_ends = self.cancelled + self.world.quirks.cancel_delay

    @property
    def finishes(self) -> float:
        return self._last_finish if self.cancelled == inf else self._cancel_ends

    def status(self, now: float) -> str:
        if now >= self.cancelled:
            return "cancelled" if now >= self._cancel_ends else "cancelling"
        if now >= self._last_finish:
            return "success"
        return "warmingUp" if self.world.quirks.unknown_status and now < self.created + 0.1 else "running"

    def run_status(self, index: int, now: float) -> str:
        if self._finishes[index] <= min(now, self.cancelled):
            return self._failures[index][0] if index in self._failures else "success"
        return self.status(now) if now >= self.cancelled else "running"

    def charges(self, now: float) -> Iterator[Charge]:
        agent, release = (self.release["agentUuid"], self.release["uuid"]) if self.release else (None, None)
        for index, (_, prompt, _) in enumerate(_unpack(self._packed)):
            if credits := self._credits[index]:
                yield Charge(
                    "record", prompt, credits, self.run_status(index, now), None, self.uuid, agent, release
                )

    def order(self) -> Sequence[int]:
        if not self.world.quirks.exports_shuffled:
            return range(self.size)
        return Random(self.world.settings.seed + self.size).sample(range(self.size), self.size)

    def exported(self) -> Sequence[int]:
        return self.order()[: max(0, self.size - self.world.quirks.export_rows_short)]

    def record_id(self, index: int) -> str:
        return str(index) if self.world.quirks.record_id_is_index else f"{draw(f'{self.uuid}{index}'):016x}"

    def _common(self) -> Json:
        node = {"uuid": self._node_uuid, "slug": "action", "childrenUuids": [], "fallbackOnFailure": False}
        return {
            "workspaceUuid": self.world.workspace_uuid,
            "workflowUuid": self.world.workflow_uuid,
            "userUuid": self.world.user_uuid,
            "releaseUuid": None,
            "nodes": [self.action | node | {"config": {}, "position": {"x": 0, "y": 0}}],
            "temporalWorkflowId": f"batch-{self.uuid}",
            "createdAt": iso(self.created),
        }

    def view(self, now: float) -> Json:
        status, until = self.status(now), min(now, self.cancelled)
        finished = status in _FINAL
        done = (
            range(self.size)
            if status == "success"
            else [i for i, at in enumerate(self._finishes) if at <= until]
        )
        failed = sum(self.run_status(index, now) == "error" for index in self._failures)
        credits = self._total_credits if finished else sum(self._credits[index] for index in done)
        if not self.world.quirks.batch_total_includes_fee:
            billed = self._billed_count if finished else sum(self._credits[index] > 0 for index in done)
            credits = max(0, credits - RECORD_CREDITS * billed)
        return self._common() | {
            "uuid": self.uuid,
            "traceUuid": None,
            "data": {"kind": self.world.quirks.batch_kind, "s3Filename": f"{self.uuid}.json"},
            "errorMessage": None,
            "status": status,
            "runsStatus": ("unhealthy" if failed else "healthy") if finished else None,
            "runsCount": self.size,
            "executedRunsCount": len(done),
            "failedRunsCount": failed,
            "creditsUsedCount": round(credits, 9),
            "updatedAt": iso(min(max(now, self.created), self.finishes)),
            "finishedAt": iso(self.finishes) if finished else None,
        }

    def _error(self, index: int, status: str) -> str | None:
        return self._failures[index][1] if status == "error" else None

    def run_view(self, index: int) -> Json:
        now = self.world.now
        uuid, status = f"{self.run_prefix}{index:08x}", self.run_status(index, now)
        finished = iso(min(self._finishes[index], self._cancel_ends)) if status in _FINAL else None
        return self._common() | {
            "uuid": uuid,
            "batchUuid": self.uuid,
            "traceUuid": uuid,
            "recordId": self.record_id(index),
            "recordTitle": self.record_id(index),
            "contextS3Filename": f"{uuid}-context.json",
            "computedConfigsS3Filename": f"{uuid}-configs.json",
            "parentUuid": None,
            "parentNodeUuid": None,
            "parentBatchUuid": None,
            "parentAgentUuid": None,
            "parentChatUuid": None,
            "parentMessageUuid": None,
            "isGroupParent": None,
            "status": status,
            "errorMessage": self._error(index, status),
            "executions": [self._execution(index, status, finished)],
            "updatedAt": finished or iso(self.created),
            "finishedAt": finished,
            "deletedAt": None,
        }

    def _execution(self, index: int, status: str, finished: str | None) -> Json:
        action = self.action
        if self.release:
            node = {"nodeAgentUuid": self.release["agentUuid"], "nodeReleaseUuid": self.release["uuid"]}
        elif action["kind"] == "tool":
            node = {"nodeToolUuid": action.get("toolUuid", ""), "nodeReleaseUuid": action.get("releaseUuid")}
        else:
            node = {"nodeActionSlug": action["actionSlug"]}
        if action["kind"] == "connector":
            node["nodeConnectorUuid"] = action.get("connectorUuid", "")
            node["nodeIntegrationSlug"] = action["integrationSlug"]
        shows_cost = finished and not self.world.quirks.runs_hide_costs
        absent = ("nodeBatchUuid", "nodeRunUuid", "nodeMessageUuid", "nodeChildIndex", "nextNodeUuid")
        return {
            **node,
            **dict.fromkeys((*absent, "title", "iconUrl")),
            "nodeKind": action["kind"],
            "nodeUuid": self._node_uuid,
            "nodeSlug": "action",
            "nodeWaitUntilFinished": True,
            "status": "success" if status == "success" else "error" if finished else "pending",
            "errorMessage": self._error(index, status),
            "creditsUsedCount": round(max(0, self._credits[index] - RECORD_CREDITS), 9) if shows_cost else 0,
            "startedAt": iso(self.created),
            "updatedAt": finished,
            "finishedAt": finished,
        }

    def _input(self, record: Json, prompt: str) -> Json:
        """The action's resolved config."""
        if self.release is None:
            return record
        if self.world.quirks.export_drops_extra_columns:
            return {"prompt": prompt} | ({"output": record["output"]} if "output" in record else {})
        return record | {"prompt": prompt}

    def _output(self, answer: Any) -> Any:
        return {"answer": answer} if self.release else answer

    def run_detail(self, index: int) -> Json:
        record, prompt, answer = _unpack(self._packed)[index]
        run = self.run_view(index)
        return {
            "run": run,
            "runComputedConfigs": {"action": self._input(record, prompt)},
            "runContext": {"action": self._output(answer)} if run["status"] == "success" else {},
        }

    def outputs(self, indexes: Sequence[int], statuses: list[str]) -> list[Json]:
        """Rows of the outputs export."""
        rows = _unpack(self._packed)
        return [
            {
                "_uuid": f"{self.run_prefix}{index:08x}",
                "_status": status,
                "_error_message": self._error(index, status),
                "input": self._input(rows[index][0], rows[index][1]),
                "output": self._output(rows[index][2]) if status == "success" else None,
            }
            for index, status in zip(indexes, statuses, strict=True)
        ]

    def table(self) -> bytes:
        """The batch's own export: its input columns, and the answers as text."""
        rows, column = _unpack(self._packed), self.world.quirks.csv_answer_column
        table = []
        for index in self.exported():
            record, _, answer = rows[index]
            if self.release and self.world.quirks.csv_drops_extra_columns:
                record = {key: record[key] for key in ("prompt", "output") if key in record}
            if self.csv_node != "action" or self.run_status(index, self.finishes) != "success":
                table.append(record)
            elif isinstance(answer, dict):
                table.append(record | {f"{column}.{key}": value for key, value in answer.items()})
            else:
                table.append(record | {column: answer})
        return _csv(table)


def encode_rows(rows: list[Json], format: str) -> bytes:
    return to_json(rows) if format == "json" else _csv(rows)
