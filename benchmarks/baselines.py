"""What a good engineer would write without this package. Each reads in.csv and writes out.csv."""

import asyncio
import contextlib
import csv
import json
import os
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx
from httpx_aiohttp import HttpxAiohttpClient

from benchmarks.data import PROMPT, SCHEMA
from benchmarks.harness import warm_up_prefect

POLL_SECONDS = 2.0
OPEN = ("pending", "generating", "running")
OUTPUT = {"type": "jsonSchema", "jsonSchema": SCHEMA}

Row = dict[str, Any]


def _connection() -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {os.environ['CARGO_API_TOKEN']}"}
    return {"base_url": f"{os.environ['CARGO_BASE_URL']}/v1/", "headers": headers, "timeout": 120}


def _question(text: str, schema: Row = SCHEMA) -> Row:
    output = {"type": "jsonSchema", "jsonSchema": schema}
    return {
        "agentUuid": os.environ["BENCH_AGENT_UUID"],
        "parts": [{"type": "text", "text": text}],
        "output": output,
    }


def _read() -> list[Row]:
    with open("in.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _write(rows: list[Row], answers: list[Row], schema: Row = SCHEMA) -> int:
    with open("out.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*rows[0], *schema["properties"]])
        writer.writeheader()
        writer.writerows(row | answer for row, answer in zip(rows, answers, strict=True))
    return len(answers)


def _answer(message: Row) -> Row:
    answer: Row = json.loads([part for part in message["parts"] if part["type"] == "text"][-1]["text"])
    return answer


def _async_client() -> httpx.AsyncClient:
    # On aiohttp's pool, because httpx's own slows down badly at this concurrency.
    return HttpxAiohttpClient(**_connection(), limits=httpx.Limits(max_connections=None))


async def _call(client: httpx.AsyncClient, method: str, path: str, body: Row | None = None) -> Any:
    pause = 0.5
    while (response := await client.request(method, path, json=body)).status_code == 429:
        await asyncio.sleep(pause := min(2 * pause, 30))
    return response.raise_for_status().json()


async def _ask_all(texts: list[str], schema: Row, concurrency: int) -> list[Row]:
    """One unnamed chat for each text, polled at once and every 2 s."""
    answers, todo = {}, iter(enumerate(texts))

    async def worker() -> None:
        for index, text in todo:
            sent = await _call(client, "POST", "ai/messages", _question(text, schema))
            path = f"ai/messages/{sent['assistantMessage']['uuid']}"
            while (message := (await _call(client, "GET", path))["message"])["status"] in OPEN:
                await asyncio.sleep(POLL_SECONDS)
            answers[index] = _answer(message)

    async with _async_client() as client:
        await asyncio.gather(*(worker() for _ in range(concurrency)))
    return [answers[index] for index in range(len(texts))]


@contextlib.contextmanager
def script(
    concurrency: int, prompt: str = PROMPT, output_schema: Row = SCHEMA
) -> Iterator[Callable[[], int]]:
    """asyncio and httpx, with no journal: one message for each record."""

    def work() -> int:
        rows = _read()
        answers = asyncio.run(_ask_all(list(map(prompt.format_map, rows)), output_schema, concurrency))
        return _write(rows, answers, output_schema)

    yield work


@contextlib.contextmanager
def packing_script(
    concurrency: int, size: int, prompt: str, output_schema: Row
) -> Iterator[Callable[[], int]]:
    """The same with `size` records in a message. It has no audit, and joins the answers by position."""

    def closed(**fields: Row) -> Row:
        return {
            "type": "object",
            "properties": fields,
            "required": list(fields),
            "additionalProperties": False,
        }

    def text(pack: list[Row]) -> str:
        items = [{"id": str(place), "prompt": prompt.format_map(row)} for place, row in enumerate(pack)]
        return f"Answer each item.\n{json.dumps(items, separators=(',', ':'))}"

    def work() -> int:
        rows = _read()
        packs = [rows[start : start + size] for start in range(0, len(rows), size)]
        schema = closed(
            answers={"type": "array", "items": closed(id={"type": "string"}, answer=output_schema)}
        )
        answers: list[Row] = []
        for pack, reply in zip(
            packs, asyncio.run(_ask_all(list(map(text, packs)), schema, concurrency)), strict=True
        ):
            answers += [*(item["answer"] for item in reply["answers"]), *[{}] * size][: len(pack)]
        return _write(rows, answers, output_schema)

    yield work


@contextlib.contextmanager
def server_script() -> Iterator[Callable[[], int]]:
    """Calls the server batch itself, 10,000 records at a time, with no pilot, journal or schema check."""

    plain = HttpxAiohttpClient(timeout=120)

    async def chunk(client: httpx.AsyncClient, prompts: list[str]) -> dict[str, Row]:
        action = {"kind": "agent", "agentUuid": os.environ["BENCH_AGENT_UUID"], "config": {}}
        body = {"action": action, "records": [{"prompt": prompt, "output": OUTPUT} for prompt in prompts]}
        batch = (await _call(client, "POST", "orchestration/actions/execute-batch", body))["batch"]
        while (await _call(client, "GET", f"orchestration/batches/{batch['uuid']}"))["batch"][
            "status"
        ] in OPEN:
            await asyncio.sleep(POLL_SECONDS)
        export = {"workflowUuid": batch["workflowUuid"], "batchUuid": batch["uuid"], "format": "json"}
        url = (await _call(client, "POST", "orchestration/runs/download-outputs", export))["url"]
        return {run["input"]["prompt"]: run["output"]["answer"] for run in (await plain.get(url)).json()}

    async def work() -> int:
        rows = _read()
        prompts = [PROMPT.format_map(row) for row in rows]
        async with _async_client() as client, plain:
            chunks = (chunk(client, prompts[start : start + 10_000]) for start in range(0, len(rows), 10_000))
            answers = {
                prompt: answer for part in await asyncio.gather(*chunks) for prompt, answer in part.items()
            }
        return _write(rows, [answers[prompt] for prompt in prompts])

    yield lambda: asyncio.run(work())


@contextlib.contextmanager
def mapped(concurrency: int) -> Iterator[Callable[[], int]]:
    """A Prefect task for each record, polling at once and every 2 s."""
    from prefect import flow, task
    from prefect.cache_policies import NO_CACHE
    from prefect.task_runners import ThreadPoolTaskRunner

    # The tasks share clients of one connection each, since one large pool costs far more CPU.
    clients: queue.LifoQueue[httpx.Client] = queue.LifoQueue()
    for _ in range(concurrency):
        clients.put(httpx.Client(**_connection()))

    @task(cache_policy=NO_CACHE)
    def score(row: Row) -> Row:
        client = clients.get()
        try:
            uuid = (
                client.post("ai/messages", json=_question(PROMPT.format_map(row)))
                .raise_for_status()
                .json()["assistantMessage"]["uuid"]
            )
            while (message := client.get(f"ai/messages/{uuid}").json()["message"])["status"] in OPEN:
                time.sleep(POLL_SECONDS)
            return _answer(message)
        finally:
            clients.put(client)

    @flow(task_runner=ThreadPoolTaskRunner(concurrency))
    def pipeline() -> int:
        rows = _read()
        return _write(rows, score.map(rows).result())

    warm_up_prefect()
    yield pipeline
