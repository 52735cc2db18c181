import asyncio
import logging
import pickle
import threading
import time
import traceback
import uuid

import pytest

from cargo_prefect.api import errors
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.messages import Message
from cargo_prefect.api.throttle import MAX_REQUESTS
from cargo_prefect.emulator import Fault, Quirks
from tests.support import SEND

pytestmark = pytest.mark.anyio

AGENTS = "GET ai/agents/list"


@pytest.fixture
async def chat(client, cargo_emulator):
    return await client.create_chat(agent_uuid=cargo_emulator.add_agent("Scorer")["uuid"])


@pytest.mark.parametrize("kind", ["status", "drop", "garbage"])
async def test_a_read_is_repeated_and_a_send_is_not(client, cargo_emulator, chat, kind):
    cargo_emulator.inject(Fault(kind, AGENTS, times=3))
    cargo_emulator.inject(Fault(kind, SEND, when="after"))

    assert [agent.name for agent in await client.list_agents()] == ["Scorer"]
    with pytest.raises(errors.OutcomeUnknownError):
        await client.post_message(chat.uuid, "Hello")
    assert len(cargo_emulator.requests(SEND)) == 1


async def test_retry_after_holds_back_every_client_of_the_process(client, cargo_emulator, chat):
    cargo_emulator.inject(Fault("status", SEND, status=429, retry_after=1))
    sending = asyncio.create_task(client.post_message(chat.uuid, "Hello"))
    await asyncio.sleep(0.4)

    async def elsewhere():
        async with client.twin() as other:
            await other.list_agents()

    await asyncio.to_thread(asyncio.run, elsewhere())
    await sending

    refused, accepted = cargo_emulator.requests(SEND)
    assert min(accepted.time, cargo_emulator.requests(AGENTS)[0].time) - refused.time >= 0.99
    assert len(cargo_emulator.ledger()) == 1


async def test_a_very_long_retry_after_is_an_error_and_not_a_hang(client, cargo_emulator):
    cargo_emulator.inject(Fault("status", status=429, retry_after=3000))

    with pytest.raises(errors.UnavailableError, match="pause of 3000 s"):
        await client.list_agents()


def test_the_request_limit_holds_across_event_loops(cargo_emulator):
    cargo_emulator.configure(round_trip=0.5)

    async def burst():
        async with CargoClient(cargo_emulator.token, cargo_emulator.url) as client:
            await asyncio.gather(*(client.list_agents() for _ in range(40)))

    threads = [threading.Thread(target=asyncio.run, args=(burst(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    times = sorted(request.time for request in cargo_emulator.requests())
    assert len(times) == 120
    assert times[MAX_REQUESTS] - times[0] >= 0.49


async def test_the_rate_adapts_to_a_limit_that_is_not_announced(client, cargo_emulator):
    cargo_emulator.configure(rate_limit=100, quirks=Quirks())
    await asyncio.gather(*(client.list_agents() for _ in range(500)))

    assert sum(request.status == 429 for request in cargo_emulator.requests()) < 120


async def test_an_address_that_does_not_answer_is_reported_in_seconds():
    started = time.monotonic()
    async with CargoClient("token", "http://127.0.0.1:9", patience=0.5) as client:
        with pytest.raises(errors.UnavailableError, match=r"Could not connect to 127\.0\.0\.1"):
            await client.list_agents()

    assert time.monotonic() - started < 5


async def test_another_workspace_is_refused_before_any_write(cargo_emulator):
    cargo_emulator.configure(quirks=Quirks.from_env(ignores_workspace_header=True))
    async with CargoClient(cargo_emulator.token, cargo_emulator.url, str(uuid.uuid4())) as client:
        with pytest.raises(errors.InputError, match=cargo_emulator.workspace_uuid):
            await client.create_chat()

    assert cargo_emulator.writes() == []


@pytest.mark.parametrize("fault", [{"kind": "drop"}, {"kind": "status", "status": 401}, {"kind": "garbage"}])
async def test_the_token_is_in_no_error_log_or_repr(client, cargo_emulator, caplog, fault):
    caplog.set_level(logging.DEBUG)
    client.patience = 0
    cargo_emulator.inject(Fault(times=None, **fault))
    with pytest.raises(errors.CargoError) as caught:
        await client.list_agents()

    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), vars(copy)) == (type(caught.value), str(caught.value), vars(caught.value))
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text + repr(client) + repr(vars(copy))
    assert cargo_emulator.token not in shown
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(client)


@pytest.mark.parametrize("newest_first", [True, False])
async def test_a_list_is_read_to_its_end_under_any_page_cap(client, cargo_emulator, newest_first):
    cargo_emulator.configure(
        quirks=Quirks(page_cap=3, newest_first=newest_first, name_matches_substring=True)
    )
    made = {(await client.create_chat("a&b=c")).uuid for _ in range(8)}
    await client.create_chat("a&b=c, and more")

    assert {chat.uuid for chat in await client.list_chats(name="a&b=c")} == made


async def test_a_list_that_keeps_growing_at_the_front_still_ends(client, cargo_emulator):
    cargo_emulator.configure(quirks=Quirks(newest_first=True))
    made = {(await client.create_chat()).uuid for _ in range(3)}
    request = client.request

    async def growing(method, path, **options):
        reply = await request(method, path, **options)
        await request("POST", "ai/chats", body={"trigger": {"type": "draft"}})
        return reply

    client.request = growing
    assert {chat.uuid for chat in await client.list_chats()} == made


async def test_an_id_cannot_name_another_route(client, cargo_emulator, unrecorded):
    with pytest.raises(errors.APIError):
        await client.get_chat("../agents/list")

    assert cargo_emulator.requests(AGENTS) == []


def message(**fields):
    base = {
        "uuid": "m",
        "chatUuid": "c",
        "type": "assistant",
        "status": "success",
        "createdAt": "2027-01-01T00:00:00Z",
    }
    return Message.parse(base | fields)


def test_a_model_keeps_unknown_fields_and_values():
    parsed = message(status="pondering", mood={"a": 1})

    assert (parsed.status, parsed.is_final, parsed.to_json()["mood"]) == ("pondering", False, {"a": 1})


def test_the_answer_is_the_text_of_the_last_step():
    def text(words):
        return {"type": "text", "text": words}

    step, tool = {"type": "step-start"}, {"type": "tool-search"}
    parts = [
        step,
        text("Let me look."),
        tool,
        step,
        text("It is "),
        {"type": "source-url"},
        text("42."),
        {"type": "new"},
    ]

    assert message(parts=parts).text == "It is 42."
