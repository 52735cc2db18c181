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


def _question(row: Row) -> Row:
    parts = [{"type": "text", "text": PROMPT.format_map(row)}]
    return {"agentUuid": os.environ["BENCH_AGENT_UUID"], "parts": parts, "output": OUTPUT}


def _read() -> list[Row]:
    with open("in.csv", newline="") as file:
        return list(csv.DictReader(file))


def _write(rows: list[Row], answers: list[Row]) -> int:
    with open("out.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], *SCHEMA["properties"]])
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


@contextlib.contextmanager
def script(concurrency: int) -> Iterator[Callable[[], int]]:
    """asyncio and httpx, with no journal: one unnamed chat for each record, polled at once and every 2 s."""

    async def work() -> int:
        rows, answers = _read(), {}
        todo = iter(enumerate(rows))

        async def worker() -> None:
            for index, row in todo:
                uuid = (await _call(client, "POST", "ai/messages", _question(row)))["assistantMessage"][
                    "uuid"
                ]
                while (message := (await _call(client, "GET", f"ai/messages/{uuid}"))["message"])[
                    "status"
                ] in OPEN:
                    await asyncio.sleep(POLL_SECONDS)
                answers[index] = _answer(message)

        async with _async_client() as client:
            await asyncio.gather(*(worker() for _ in range(concurrency)))
        return _write(rows, [answers[index] for index in range(len(rows))])

    yield lambda: asyncio.run(work())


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
                client.post("ai/messages", json=_question(row))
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
