"""Reading server batches: whose one is, what each record came to, and what it all cost."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

from cargo_prefect.api.base import JSON
from cargo_prefect.api.batches import FINAL_STATUSES, RECORD_FEE, Batch, Run
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import APIError, AuthenticationError
from cargo_prefect.api.polling import Polling, search_pause
from cargo_prefect.batch.attempt import Attempt
from cargo_prefect.batch.keys import prefix_of
from cargo_prefect.batch.options import CLOCK_MARGIN

NONCE_COLUMN = "cargoPrefectChunk"
"""In each record, the id of its attempt and, after a colon, what that holds."""

Verdict = Literal["ours", "not ours", "too early", "cannot tell"]

# Cargo may file an action's batch under either.
_KINDS = ["records", "form"]
_FEW_MISSING = 100
_SHORT_LAG = 5.0


class RunRow(NamedTuple):
    status: str
    error: str | None
    answer: Any


def nonce_of(attempt: Attempt) -> str:
    return f"{attempt.id}:{contents_of(attempt)}"


def contents_of(attempt: Attempt) -> str:
    """How many records a batch has. For packs, `:pack:` and the prefix of their rows' keys follow."""
    return f"{attempt.size}:pack:{prefix_of(attempt.keys[0]).hex()}" if attempt.packs else str(attempt.size)


def read_contents(contents: str) -> tuple[int | None, bytes | None]:
    """The count and prefix in `contents_of`. Format 1 gave no count, and only packs have a prefix."""
    count, is_packed, prefix = contents.partition(":pack:")
    return int(count) if count else None, bytes.fromhex(prefix) if is_packed else None


def attempt_in(record: JSON) -> str:
    """The id of the attempt that sent a record, or "" if the record does not show one."""
    return str(record.get(NONCE_COLUMN) or "").partition(":")[0]


class Search:
    """Looks for an attempt whose submission got no reply. Only the nonce proves a batch to be ours."""

    def __init__(self, client: CargoClient, attempt: Attempt) -> None:
        self._client, self._agent, self._id = client, attempt.sender.agent, attempt.id
        self._since = (attempt.sent_at or 0) - CLOCK_MARGIN
        self._key_of, self._keys = attempt.message_keyer(), set(attempt.message_keys)
        self._verdicts: dict[str, Verdict] = {}

    async def look(self) -> tuple[Verdict, Batch | None]:
        """The batch, or else the strongest doubt that any batch leaves."""
        doubts: set[Verdict] = set()
        for batch in await recent_batches(self._client, self._agent, self._since):
            if self._verdicts.get(batch.uuid, "too early") == "too early":
                self._verdicts[batch.uuid] = await self._examine(batch)
            if self._verdicts[batch.uuid] == "ours":
                return "ours", batch
            doubts.add(self._verdicts[batch.uuid])
        order: tuple[Verdict, ...] = ("too early", "cannot tell")
        return next((verdict for verdict in order if verdict in doubts), "not ours"), None

    async def would_find(self, batch: Batch, settle: float) -> bool:
        """Whether a batch that is known to be ours is among those that a search examines."""
        async for _ in Polling(settle, search_pause):
            listed = await recent_batches(self._client, self._agent, self._since)
            if any(candidate.uuid == batch.uuid for candidate in listed):
                return True
        return False

    async def _examine(self, batch: Batch) -> Verdict:
        if NONCE_COLUMN in (given := await first_input(self._client, batch)):
            return "ours" if attempt_in(given) == self._id else "not ours"
        if not batch.is_final:
            return "too early"
        if not given and not batch.runs_count and not batch.credits_used_count:
            return "not ours"  # Or ours and never begun, which comes to the same.
        rows = await _input_rows(self._client, batch)
        if any(row.get(NONCE_COLUMN) for row in rows):
            return "ours" if any(attempt_in(row) == self._id for row in rows) else "not ours"
        prompts = [row["prompt"] for row in rows if row.get("prompt")]
        if prompts and not any(self._key_of(prompt) in self._keys for prompt in prompts):
            return "not ours"
        return "cannot tell"


async def recent_batches(client: CargoClient, agent: str, since: float) -> list[Batch]:
    """The list has no date filter. It is left early only once it has shown itself to be newest first."""
    recent, older, previous, descending = [], 0, float("inf"), True
    async for batch in client.iter_batches({"includedDataKinds": _KINDS}):
        created = batch.created_at.timestamp()
        descending, previous = descending and created <= previous, created
        if created >= since:
            if not batch.nodes or any(node.get("agentUuid") == agent for node in batch.nodes):
                recent.append(batch)
        elif (older := older + 1) >= 50 and descending:
            break
    return recent


async def sample_record(client: CargoClient, batch: Batch) -> JSON:
    """One of a batch's records, with its extra columns if Cargo shows them anywhere yet."""
    given = await first_input(client, batch)
    return (
        given
        if NONCE_COLUMN in given or not batch.is_final
        else next(iter(await _input_rows(client, batch)), {})
    )


async def first_input(client: CargoClient, batch: Batch, listed: Sequence[Run] = ()) -> JSON:
    """What one of a batch's runs was given. `listed` are any that the caller has already."""
    run = listed[0] if listed else await anext(client.iter_runs(batch), None)
    given = (await client.get_run(run.uuid)).input if run else None
    return given if isinstance(given, dict) else {}


async def _input_rows(client: CargoClient, batch: Batch) -> list[dict[str, str]]:
    try:
        return await client.download_batch(batch.uuid)
    except AuthenticationError:
        raise
    except APIError:
        return []


async def read_runs(
    client: CargoClient, batch: Batch, key_of: Callable[[str], bytes], keys: Collection[bytes], settle: float
) -> tuple[dict[bytes, RunRow], int]:
    """Each finished run under the key of the prompt that it was given, and how many had a strange prompt."""
    rows: dict[bytes, RunRow] = {}
    read: set[str] = set()

    def take(uuid: str, status: str, error: str | None, given: Any, output: Any) -> None:
        answer = output.get("answer") if isinstance(output, dict) else None
        if status in FINAL_STATUSES and (status != "success" or answer is not None or last_look):
            read.add(uuid)
            prompt = given.get("prompt") if isinstance(given, dict) else None
            if isinstance(prompt, str) and (key := key_of(prompt)) in keys:
                rows[key] = RunRow(status, error or None, answer)

    expected = len(keys) if batch.status == "success" else batch.runs_count
    last_look = False
    async for waited in Polling(settle, search_pause):
        if not expected or (exported := await client.export_runs(batch)) is None:
            break
        for row in exported:
            take(row["_uuid"], row["_status"], row.get("_error_message"), row.get("input"), row.get("output"))
        missing = expected - len(read)
        # The export can lag. A few stragglers are quicker to fetch one by one.
        if missing <= 0 or (missing <= _FEW_MISSING and waited >= _SHORT_LAG):
            break
    if len(read) < expected:
        last_look = True
        unread = [run.uuid async for run in client.iter_runs(batch) if run.uuid not in read]
        for run in await client.fetch_runs(unread):
            take(run.uuid, run.status, run.error_message, run.input, run.output)
    return rows, len(read) - len(rows)


async def read_prompts(client: CargoClient, batch: Batch, expected: int) -> set[str]:
    """The prompts that a batch's runs show so far, whether or not they have finished."""
    inputs = [row.get("input") for row in await client.export_runs(batch) or ()]
    if len(prompts := prompts_in(inputs)) < expected:
        runs = await client.fetch_runs([run.uuid async for run in client.iter_runs(batch)])
        prompts |= prompts_in([run.input for run in runs])
    return prompts


def prompts_in(inputs: list[Any]) -> set[str]:
    return {
        given["prompt"]
        for given in inputs
        if isinstance(given, dict) and isinstance(given.get("prompt"), str)
    }


def answer_text(answer: Any, quote_strings: bool) -> str:
    """The answer as the chat route would have stored it, so that both routes read it the same way."""
    return answer if isinstance(answer, str) and not quote_strings else json.dumps(answer, ensure_ascii=False)


async def first_runs(client: CargoClient, batch: Batch, count: int) -> list[Run]:
    runs: list[Run] = []
    async for run in client.iter_runs(batch):
        runs.append(run)
        if len(runs) >= min(count, batch.runs_count):
            break
    return runs


def answering_release(runs: list[Run]) -> str | None:
    """The release that some of a batch's runs name, if they name one."""
    named = (step.get("nodeReleaseUuid") for run in runs for step in run.executions)
    return next((release for release in named if release), None)


def cost_of(run: Run) -> float:
    """What a run shows that it cost, which leaves out the fee for its record."""
    return sum(step.get("creditsUsedCount") or 0 for step in run.executions)


async def total_leaves_out_fee(client: CargoClient, batch: Batch, listed: Sequence[Run] = ()) -> bool | None:
    """Whether a batch's total is only the sum of its runs, which never show the fee. None if they show 0.

    Args:
        listed: Those of its runs that the caller has already.
    """
    runs = listed if len(listed) >= batch.runs_count > 0 else [run async for run in client.iter_runs(batch)]
    steps = sum(map(cost_of, runs))
    return (batch.credits_used_count or 0) < steps + RECORD_FEE * len(runs) / 2 if steps else None
