"""What a run leaves in Prefect, and that leaving it costs the work nothing."""

import asyncio
import html
import re
import socket
import time
import uuid
from datetime import UTC, date, datetime
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from prefect import flow
from prefect.client.orchestration import SyncPrefectClient

from cargo_prefect import AgentSpec, InputError, markup, tasks
from cargo_prefect.emulator import Answer
from cargo_prefect.reporting import artifacts as artifacts_module
from cargo_prefect.tasks import aio
from tests.pipelines.helpers import artifacts, events, post, stored_events, until

HOSTILE = "![i](http://127.0.0.1/i.png) <script>a()</script> http://127.0.0.1/b `c` a|b \\| **d**"
OURS = {"p", "a", "h3", "pre", "table", "thead", "tbody", "tr", "th", "td"}


class Rendered(HTMLParser):
    """Markdown as a browser would get it."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.blocks = {token.type for token in MarkdownIt().enable("table").parse(markdown)}
        self.feed(MarkdownIt().enable("table").render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for _, value in attributes]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def cargo(prefect_server, cargo_credentials):
    return cargo_credentials


def run(work):
    state = flow(work, name="reported")(return_state=True)
    return state.state_details.flow_run_id, state.result(raise_on_failure=False)


def task_names(flow_run):
    return {run["name"] for run in post("/task_runs/filter", flow_runs={"id": {"any_": [str(flow_run)]}})}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"\n\r\t\\|`*#<>&\"' x\x00\ud83d", HOSTILE, "</pre>", "```"])).map("".join))
def test_no_text_leaves_its_element(text):
    page = markup.page(markup.paragraph(text), markup.listing(text), markup.table([text], [[text]]))
    shown = Rendered(page.encode().decode())
    assert shown.blocks == {"html_block"}
    assert [tag for tag in shown.tags if tag != "br"] == [
        "p",
        "pre",
        "table",
        "thead",
        "tr",
        "th",
        "tbody",
        "tr",
        "td",
    ]


def test_cards_and_long_words_are_broken_to_fit_and_lose_no_text():
    url, sentence = (
        "https://example.com/" + "long_&_" * 30,
        "Stopped at the spending cap. 32 answered, 0 failed.",
    )
    for page, text, width in (
        (markup.card("", sentence), sentence, 31),
        (markup.paragraph(url), url, 60),
        (markup.table(["", ""], [[url, url]], 1000), url * 2, 36),
    ):
        assert Rendered(page).text == text
        assert max(len(html.unescape(line)) for line in re.split("<[^>]+>", page)) <= width


def test_every_artifact_keeps_hostile_text_as_text(cargo, cargo_emulator):
    cargo_emulator.configure(responder=lambda q: Answer(error=HOSTILE) if "bad" in q.prompt else HOSTILE)

    def work():
        agent = tasks.apply_agent(cargo, AgentSpec(name=HOSTILE, system_prompt=f"{HOSTILE}\n\n{HOSTILE}"))
        tasks.ask(cargo, agent, "Hello")
        rows = [{HOSTILE: HOSTILE, "k": key} for key in ("good", "bad")]
        tasks.run_batch(cargo, agent, rows, prompt=f"{{k}} {{{HOSTILE}}}", job=HOSTILE, max_failure_rate=1)
        return agent

    flow_run, agent = run(work)
    found = until(lambda: len(found := artifacts(flow_run)) == 6 and found)
    for topic in ("plan", "release", "replies", "summary"):
        shown = Rendered(found[topic]["data"])
        assert shown.blocks == Rendered(found[topic]["description"]).blocks == {"html_block"}
        assert set(shown.tags) <= OURS
        assert set(shown.links) <= {agent.url}
        assert HOSTILE in shown.text
    # As the job, agent, cause, column, cell and answer.
    assert Rendered(found["summary"]["data"]).text.count(HOSTILE) == 6
    assert until(lambda: len(task_names(flow_run)) == 3)


def test_a_run_shows_its_agent_counts_and_causes_but_no_event_quotes_a_record(cargo, cargo_emulator):
    name, job = f"Scorer {uuid.uuid4().hex}", str(uuid.uuid4())
    cargo_emulator.configure(
        responder=lambda q: Answer(error="Overloaded.") if q.prompt[-1] in "12" else "Confidential answer",
        credits_per_answer=0.5,
    )
    rows = [{"name": f"Confidential {n}"} for n in range(5)]

    async def work():
        agent = await aio.apply_agent(cargo, AgentSpec(name=name))
        await aio.run_batch(cargo, agent, rows, prompt="{name}", job=job)

    began = datetime.now(UTC)
    state = asyncio.run(flow(work)(return_state=True))
    flow_run = state.state_details.flow_run_id
    assert state.is_failed()
    found = until(lambda: {"summary", "progress"} <= (found := artifacts(flow_run)).keys() and found)
    assert "3 answered, 2 failed, 2.5 credits" in found["summary"]["description"]
    assert "<td>2</td><td>Overloaded.</td>" in found["summary"]["data"]
    assert "<td>Confidential 0</td><td>Confidential answer</td>" in found["summary"]["data"]
    [failed] = events("cargo.batch", f"cargo.job.{job}")
    assert (failed["event"], failed["payload"]["credits"]) == ("cargo.batch.failed", 2.5)
    assert f"prefect.flow-run.{flow_run}" in str(failed["related"])
    [deployed] = events("cargo.agent", f"cargo.agent.{name}")
    assert deployed["payload"]["agent_url"] in found["summary"]["data"]
    everything = str([stored_events(prefix, since=began) for prefix in ("cargo.", "prefect.artifact")])
    assert "Confidential" not in everything
    assert cargo_emulator.token not in everything + str(found)
    until(lambda: task_names(flow_run) == {f"apply_agent: {name}", f"run_batch: {name}"})


def test_progress_is_live_and_written_seldom(cargo, cargo_emulator, monkeypatch):
    cargo_emulator.add_agent("Scorer")
    cargo_emulator.configure(latency=0.3)
    monkeypatch.setattr(artifacts_module, "UPDATE_SECONDS", 1)
    written, request = [], SyncPrefectClient.request

    def spy(client, method, path, **options):
        if isinstance(data := (options.get("json") or {}).get("data"), float):
            written.append(data)
        return request(client, method, path, **options)

    monkeypatch.setattr(SyncPrefectClient, "request", spy)
    rows = [{"n": n} for n in range(24)]
    flow_run, result = run(
        lambda: tasks.run_batch(cargo, "Scorer", rows, prompt="{n}", job="j", concurrency=2)
    )
    until(lambda: artifacts(flow_run)["progress"]["data"] == 100)
    assert any(0 < percent < 100 for percent in written)
    assert len(written) <= result.seconds / artifacts_module.UPDATE_SECONDS + 2


def test_many_messages_share_one_artifact(cargo, cargo_emulator):
    cargo_emulator.add_agent("Scorer")
    cargo_emulator.configure(credits_per_answer=1)
    flow_run, _ = run(lambda: tasks.ask.map(cargo, "Scorer", list("abcdef")).result())
    until(lambda: "6 messages, 0 failed, 6 credits" in str(artifacts(flow_run)))
    found = post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [str(flow_run)]}})
    [artifact] = [each for each in found if each["metadata_"]["cargo"] == "replies"]
    assert "Open Scorer in Cargo" in artifact["data"]


def test_the_sample_can_be_turned_off(cargo, cargo_emulator, monkeypatch):
    monkeypatch.setenv("CARGO_PREFECT_SAMPLE_ROWS", "0")
    cargo_emulator.add_agent("Scorer")
    flow_run, _ = run(lambda: tasks.run_batch(cargo, "Scorer", [{"n": "Private"}], prompt="{n}", job="j"))
    assert "Private" not in until(lambda: artifacts(flow_run).get("summary"))["data"]


def test_the_summary_shows_the_prompts_columns_and_warns_of_unmatched_corrections(
    cargo, cargo_emulator, caplog
):
    cargo_emulator.add_agent("Scorer")
    rows = [{"id": 7, "owner": "Sales", "text": "Late", "day": date(2027, 1, 4)}]
    fixes = [{"text": "Private", "day": "2027-01-04", "cargo_answer": "Yes"}]
    work = {"prompt": "{Text} on {day}", "job": "j", "corrections": fixes}
    flow_run, _ = run(lambda: tasks.run_batch(cargo, "Scorer", rows, **work))

    summary = until(lambda: artifacts(flow_run).get("summary"))
    assert "<tr><td>Late</td><td>2027-01-04</td>" in summary["data"]
    assert "1 correction matched no row." in Rendered(summary["description"]).text
    [warning] = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert ("1 correction matched no row" in warning, "Private" in warning) == (True, False)


@pytest.mark.parametrize("sample_rows", [0, 1])
def test_a_failed_gate_shows_as_many_wrong_rows_as_the_sample_allows(
    cargo, cargo_emulator, monkeypatch, caplog, sample_rows
):
    monkeypatch.setenv("CARGO_PREFECT_SAMPLE_ROWS", str(sample_rows))
    cargo_emulator.configure(responder=lambda question: "Private answer")
    rows = [{"text": text, "truth": "Private label"} for text in "ab"]
    spec = AgentSpec(
        name="Gated", model="gpt-6-luna", gate={"table": rows, "prompt": "{text}", "expected": "truth"}
    )
    flow_run, error = run(lambda: tasks.apply_agent(cargo, spec))

    page = until(lambda: artifacts(flow_run).get("gate"))["data"]
    assert page.count("</td><td>Private label</td><td>Private answer</td></tr>") == sample_rows
    assert ["Private" in text for text in (page, caplog.text, str(error))] == [
        sample_rows,
        sample_rows,
        False,
    ]


def test_a_date_in_a_table_has_no_quotes():
    assert "<td>2027-01-04</td><td>true</td>" in markup.table(["", ""], [[date(2027, 1, 4), True]])


def test_a_run_that_cannot_begin_emits_a_failure(cargo):
    job = str(uuid.uuid4())
    _, error = run(lambda: tasks.run_batch(cargo, "Nobody", [{"n": 1}], prompt="{n}", job=job))
    assert isinstance(error, InputError)
    assert events("cargo.batch.failed", f"cargo.job.{job}")[0]["payload"]["error"] == "InputError"


@pytest.mark.parametrize("server", ["refusing", "silent"])
def test_paid_work_ends_on_time_when_artifacts_cannot_be_written(cargo, cargo_emulator, monkeypatch, server):
    cargo_emulator.add_agent("Scorer")
    monkeypatch.setattr(artifacts_module, "PATIENCE", 0.5)
    monkeypatch.setattr(artifacts_module, "_writer", artifacts_module._ArtifactWriter())
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if server == "silent":
            listener.listen()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        monkeypatch.setattr(artifacts_module, "get_client", lambda **options: SyncPrefectClient(address))

        def work():
            started = time.monotonic()
            result = tasks.run_batch(cargo, "Scorer", [{"n": n} for n in range(5)], prompt="{n}", job="j")
            return result, time.monotonic() - started - result.seconds

        flow_run, (result, delay) = run(work)
    assert (result.counts["success"], len(cargo_emulator.ledger())) == (5, 5)
    assert delay < 5
    assert artifacts(flow_run) == {}
