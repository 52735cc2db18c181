"""The tasks that start and await a server batch of any action."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from cargo_prefect.api.batches import RECORD_FEE, Batch
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import CargoError
from cargo_prefect.api.once import SETTLE
from cargo_prefect.batch.options import check_number
from cargo_prefect.batch.routes.batch_results import recent_batches, total_leaves_out_fee
from cargo_prefect.chat.wait import read_acknowledged
from cargo_prefect.tasks.once import CallRecovery, TaskCall
from cargo_prefect.tasks.payments import add_payments, payment, predates_flow_run
from cargo_prefect.tasks.scope import TaskScope, task_scope

_RUNS_AT_ONCE = 32
_NAMES_AN_ACTION = ("agentUuid", "toolUuid", "templateSlug", "integrationSlug", "actionSlug")
_SEND_GRACE = 3.0
_BATCHES = "Server batches"


async def start_batch(
    client: CargoClient,
    action: Mapping[str, Any],
    records: Sequence[Mapping[str, Any]],
    *,
    settle: float = SETTLE,
) -> Batch:
    """Run an agent, tool or connector `action` over `records`, once however often the task is retried.

    ```python
    batch = start_batch(cargo, {"tool_uuid": tool}, [{"domain": "acme.example"}])
    ```

    Args:
        action: `{"tool_uuid": …}`, `{"agent_uuid": …}` or `{"integration_slug": …, "action_slug": …}`.
            Cargo would drop its `config`, so those inputs are copied into each record that lacks them.
        records: The action's inputs, one dict for each run.
        settle: Seconds to look for the result of a request that got no reply, before it is sent again.
    """
    check_number("settle", settle, 0)
    rows = [dict(record) for record in records]
    target = {to_camel(to_snake(key)): value for key, value in action.items()}

    async def search(client: CargoClient, since: float) -> list[str]:
        agent: Any = target.get("agentUuid")  # None matches the batches of other actions.
        batches = await recent_batches(client, agent, since)
        return [batch.uuid for batch in batches if _may_run(batch, target)]

    async def confirm(client: CargoClient, uuid: str) -> bool | None:
        return await _has_records(client, uuid, [{**(target.get("config") or {}), **row} for row in rows])

    recovery = CallRecovery(
        lambda uuid: read_acknowledged(client.get_batch, uuid, settle), search=search, confirm=confirm
    )
    async with task_scope(client) as scope:
        call = await TaskCall.identify(client, scope, "start_batch", {"action": target, "records": rows})
        unconfirmed = f"a batch that got no reply (call {call.key[:8]})"

        async def cancel_unconfirmed(client: CargoClient) -> None:
            if uuid := await call.find(client, recovery, _SEND_GRACE):
                await client.cancel_batch(uuid)

        async def start() -> Batch:
            try:
                batch = await call.once(lambda: client.start_batch(action, rows), recovery, settle)
            except BaseException:
                if call.intent:
                    scope.track(unconfirmed, cancel_unconfirmed)
                raise
            scope.untrack(unconfirmed)
            _track(scope, batch.uuid)
            await add_payments({batch.uuid: payment(_BATCHES, None, len(rows))}, wait=False)
            return batch

        return await scope.unless_stopped(start(), grace=_SEND_GRACE)


async def wait_for_batch(client: CargoClient, uuid: str, *, timeout: float = 3600) -> Batch:
    """Poll until the batch has ended.

    ```python
    batch = wait_for_batch(cargo, batch.uuid)
    ```

    Args:
        uuid: The batch's.
        timeout: Seconds to wait. After that this raises, and the batch goes on running.
    """
    async with task_scope(client) as scope:
        name = _track(scope, uuid)
        batch = await scope.unless_stopped(client.wait_for_batch(uuid, timeout=timeout))
        scope.untrack(name)
    if not await predates_flow_run(client, batch.created_at):
        await add_payments({uuid: payment(_BATCHES, await _cost(client, batch), batch.runs_count)})
    return batch


async def _cost(client: CargoClient, batch: Batch) -> float | None:
    """A batch's total, with the fee for its records unless its runs show that the total has it."""
    if not batch.credits_used_count:
        return batch.credits_used_count
    has_fee = False
    with contextlib.suppress(CargoError):  # The batch has ended, whatever becomes of this.
        has_fee = await total_leaves_out_fee(client, batch) is False
    return batch.credits_used_count + (0 if has_fee else RECORD_FEE * batch.runs_count)


def _track(scope: TaskScope, uuid: str) -> str:
    scope.track(name := f"batch {uuid}", lambda client: client.cancel_batch(uuid))
    return name


def _may_run(batch: Batch, target: Mapping[str, Any]) -> bool:
    """Whether a batch may be running the action. It is not, if it shows its nodes and none is that."""
    named = {key: target[key] for key in _NAMES_AN_ACTION if target.get(key)}
    return not batch.nodes or any(
        all(node.get(key) in (None, value) for key, value in named.items()) and node.keys() & _NAMES_AN_ACTION
        for node in batch.nodes
    )


async def _has_records(client: CargoClient, uuid: str, records: list[dict[str, Any]]) -> bool | None:
    """Whether a batch's runs have exactly these inputs, or None if Cargo does not show enough to tell.

    Only the fields that the runs show are compared, since Cargo may drop those that the action ignores.
    """
    batch = await client.get_batch(uuid)
    if batch.runs_count > len(records) or (
        batch.is_final and not (batch.runs_count or batch.credits_used_count)
    ):
        return False
    runs, fields = [run.uuid async for run in client.iter_runs(batch)], None
    unmatched: Counter[str] = Counter()
    for start in range(0, len(runs), _RUNS_AT_ONCE):
        for run in await client.fetch_runs(runs[start : start + _RUNS_AT_ONCE]):
            if not isinstance(run.input, dict):
                return None
            if fields is None:
                if not (fields := sorted(run.input.keys() & {key for record in records for key in record})):
                    return None
                unmatched.update(_fingerprint(record, fields) for record in records)
            if not unmatched[given := _fingerprint(run.input, fields)]:
                # Cargo may have evaluated an expression in one of the records.
                return None if any("{{" in str(value) for row in records for value in row.values()) else False
            unmatched[given] -= 1
    return True if fields and not unmatched.total() else None


def _fingerprint(record: Mapping[str, Any], fields: list[str]) -> str:
    """The fields' values as text, so that a number matches even if Cargo has turned it into a string."""
    values = (record.get(field) for field in fields)
    return repr([value if isinstance(value, str) else json.dumps(value, sort_keys=True) for value in values])
