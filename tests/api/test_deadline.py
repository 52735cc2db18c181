"""A request that crawls is ended, and a large one that keeps moving is not."""

import asyncio

import pytest

from cargo_prefect.api import errors, transport
from cargo_prefect.chat.send import send_once
from cargo_prefect.chat.wait import wait_for_reply
from cargo_prefect.emulator import Fault, Quirks, default_answer
from tests.support import SEND, billed

pytestmark = pytest.mark.anyio

UPLOAD = "PUT content/objects/{path}"
TIMEOUT = 0.6
LARGE = 40_000_000
"""More bytes than the sockets' buffers hold."""


@pytest.fixture
def cargo(cargo_emulator, client, monkeypatch):
    monkeypatch.setattr(transport, "REQUEST_TIMEOUT", TIMEOUT)
    monkeypatch.setattr(transport, "_READ_TIMEOUT", TIMEOUT)
    client.patience = 0
    cargo_emulator.configure(quirks=Quirks())
    return cargo_emulator


async def finished_batch(client, cargo, answer):
    cargo.configure(responder=lambda question: answer)
    return await client.start_batch({"agent_uuid": cargo.add_agent("Scorer")["uuid"]}, [{"prompt": "Hello"}])


async def test_a_read_whose_reply_trickles_is_ended(client, cargo):
    cargo.add_agent("Scorer")
    cargo.inject(Fault("trickle", times=None, seconds=30))
    with pytest.raises(errors.UnavailableError, match="too slow"):
        await asyncio.wait_for(client.list_agents(), 5)


async def test_a_send_whose_reply_trickles_is_looked_up(client, cargo):
    cargo.add_agent("Scorer")
    cargo.inject(Fault("trickle", SEND, seconds=30))
    handle = await asyncio.wait_for(send_once(client, "Scorer", "Hello"), 5)

    assert (await wait_for_reply(client, handle)).text == default_answer("Hello")
    assert billed(cargo) == {"Hello": 1}


async def test_a_download_that_trickles_is_fetched_again(client, cargo):
    batch = await finished_batch(client, cargo, "x" * 1000)
    cargo.inject(Fault("trickle", "GET download", seconds=30))
    (result,) = await asyncio.wait_for(client.get_batch_results(batch.uuid), 5)

    assert (result.output, len(cargo.requests("GET download"))) == ({"answer": "x" * 1000}, 2)


async def test_a_large_download_may_outlast_the_timeout(client, cargo):
    batch = await finished_batch(client, cargo, "x" * 1_000_000)
    cargo.inject(Fault("trickle", "GET download", seconds=2 * TIMEOUT))
    (result,) = await client.get_batch_results(batch.uuid)

    assert (len(result.output["answer"]), len(cargo.requests("GET download"))) == (1_000_000, 1)


async def test_an_upload_that_stalls_is_ended_however_much_had_gone(client, cargo):
    cargo.inject(Fault("slow_upload", UPLOAD, times=None, seconds=100_000))
    with pytest.raises(errors.UnavailableError, match="too slow"):
        await asyncio.wait_for(client.upload_file("big.txt", b"x" * LARGE), 5)

    await asyncio.to_thread(cargo.stop)  # Frees the sockets that still hold unsent bytes.


async def test_a_large_upload_may_outlast_the_timeout(client, cargo, monkeypatch):
    timeout = 4  # Longer than a busy machine stalls.
    monkeypatch.setattr(transport, "REQUEST_TIMEOUT", timeout)
    monkeypatch.setattr(transport, "_READ_TIMEOUT", timeout)
    content = b"0123456789" * (LARGE // 10)
    cargo.inject(Fault("slow_upload", UPLOAD, seconds=2 * timeout))
    await client.upload_file("big.txt", content)

    assert len(cargo.requests(UPLOAD)) == 1
    assert await client.request("GET", "content/objects/big.txt", raw=True) == content
