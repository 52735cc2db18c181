import json
import os
import socket
import time
from dataclasses import asdict, fields
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
import pytest

from cargo_prefect.emulator import Emulator, EmulatorProcess, Fault, Quirks

SEND = "POST ai/messages"
AGENTS = "ai/agents/list"


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize(("when", "billed"), [("before", 0), ("after", 1)])
@pytest.mark.parametrize("kind", ["status", "drop", "garbage"])
def test_a_fault_replaces_the_reply_before_or_after_cargo_acts(cargo, http, agent, kind, when, billed):
    chat = http.chat(agent)
    cargo.inject(Fault(kind, SEND, when))
    failure = {"status": httpx.HTTPStatusError, "drop": httpx.TransportError, "garbage": json.JSONDecodeError}
    with pytest.raises(failure[kind]):
        http.say(chat).raise_for_status().json()
    assert len(cargo.ledger()) == cargo.writes().count(SEND) == billed
    assert http.say(chat).is_success


def test_a_late_request_lands_after_its_504(cargo, http, agent):
    cargo.inject(Fault("late", SEND, seconds=30))
    assert http.say(http.chat(agent)).status_code == 504
    assert cargo.ledger() == []
    cargo.advance(30)
    assert len(cargo.ledger()) == 1


def test_a_slow_send_is_billed_though_the_client_gave_up(cargo, http, agent):
    chat = http.chat(agent)
    cargo.inject(Fault("slow", SEND, seconds=0.5))
    http.timeout = httpx.Timeout(5, read=0.02)
    with pytest.raises(httpx.ReadTimeout):
        http.say(chat)
    assert eventually(cargo.ledger)


def test_a_send_is_billed_when_the_client_closes_at_once(cargo, agent):
    body = json.dumps({"agentUuid": agent["uuid"], "parts": [{"type": "text", "text": "Hi"}]})
    headers = f"Host: x\r\nAuthorization: Bearer {cargo.token}\r\nContent-Type: application/json\r\n"
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", httpx.URL(cargo.url).port)) as connection:
            connection.sendall(
                f"POST /v1/ai/messages HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode()
            )
            connection.sendall(body.encode())
    assert eventually(lambda: len(cargo.ledger()) == 20)


def test_a_fault_skips_then_fires_a_set_number_of_times(cargo, http):
    cargo.inject(Fault("status", skip=1, times=2, status=429, reason="slowDown", retry_after=3))
    responses = [http.get(AGENTS) for _ in range(4)]
    assert [request.status for request in cargo.requests()] == [200, 429, 429, 200]
    assert (responses[1].headers["retry-after"], responses[1].json()) == ("3", {"reason": "slowDown"})


def test_a_fault_rate_follows_the_seed(cargo, http):
    cargo.inject(Fault("status", times=None, rate=0.5))

    def statuses(seed):
        cargo.configure(seed=seed)
        return [http.get(AGENTS).status_code for _ in range(20)]

    assert statuses(1) == statuses(1) != statuses(2)
    cargo.clear_faults()
    assert set(statuses(1)) == {200}


def test_a_misspelt_route_is_an_error(cargo):
    with pytest.raises(ValueError, match="'POST ai/messages'"):
        cargo.inject(Fault("drop", "POST ai/message"))
    with pytest.raises(ValueError, match="no route"):
        cargo.requests("GET /v1/ai/agents/list")


def test_past_the_rate_limit_come_bare_429s(cargo, http):
    cargo.configure(rate_limit=0.01)
    first, second = http.get(AGENTS), http.get(AGENTS)
    assert (first.status_code, second.status_code, second.content) == (200, 429, b"")
    assert "retry-after" not in second.headers


def test_replies_are_delayed_and_dated_by_the_emulators_clock(cargo, http):
    cargo.configure(round_trip=0.05)
    cargo.advance(86400)
    response = http.get(AGENTS)
    assert response.elapsed.total_seconds() >= 0.05
    assert parsedate_to_datetime(response.headers["date"]).timestamp() == pytest.approx(
        time.time() + 86400, abs=30
    )


def test_the_log_keeps_queries_and_bodies_and_writes_leave_out_reads(cargo, http, agent):
    http.ok("POST ai/templates/list", {})
    http.chat(agent, name="n")
    http.ok("GET ai/chats/list", name="n", **{"messageStatuses[]": "error"})
    assert cargo.writes() == ["POST ai/chats"]
    assert cargo.requests("POST ai/chats")[0].body["name"] == "n"
    assert cargo.requests()[-1].query == {"name": "n", "messageStatuses": ["error"]}
    cargo.clear_requests()
    assert cargo.requests() == cargo.writes() == []


def test_a_child_process_takes_the_same_controls(wire):
    with EmulatorProcess(credits_per_answer=2, quirks=Quirks()) as cargo, wire(cargo) as http:
        chat = http.chat(cargo.add_agent("A"))
        cargo.inject(Fault("status", SEND, "after"))
        assert http.say(chat).status_code == 502
        assert ([charge.prompt for charge in cargo.ledger()], cargo.spent()) == (["Hello"], 2)
        with pytest.raises(ValueError, match="forward"):
            cargo.advance(-1)
    with pytest.raises(ProcessLookupError):
        os.kill(cargo.pid, 0)


def test_the_environment_selects_the_opposite_quirks(monkeypatch):
    monkeypatch.setenv("CARGO_EMULATOR_QUIRKS", "opposite")
    assert Emulator().quirks == Quirks.opposite()
    assert Emulator(quirks=Quirks()).quirks == Quirks()


def test_every_unknown_has_an_opposite_and_no_defect_does():
    names = [field.name for field in fields(Quirks)]
    usual, opposite = asdict(Quirks()), asdict(Quirks.opposite())
    assert [name for name in names if usual[name] != opposite[name]] == names[
        : names.index("chat_creation_credits")
    ]


def test_the_manual_lists_every_quirk():
    manual = (Path(__file__).parents[2] / "docs" / "emulator.md").read_text()
    assert [field.name for field in fields(Quirks) if f"`{field.name}`" not in manual] == []
