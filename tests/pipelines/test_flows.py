"""The three flows, run in this process."""

import contextvars
import functools
import html
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from prefect import flow
from prefect.client.orchestration import PrefectClient
from prefect.flow_runs import resume_flow_run
from prefect.variables import Variable

from cargo_prefect import BatchError, InputError, tasks
from cargo_prefect.api.errors import CargoError, GateError
from cargo_prefect.emulator import Answer, default_answer
from cargo_prefect.tasks.history import RunHistory
from flows.classification import classification
from flows.heartbeat import heartbeat
from flows.research import research
from tests.pipelines.helpers import (
    BLOCK,
    after_the_gate,
    artifacts,
    events,
    post,
    read_csv,
    read_lines,
    until,
    write_leads,
)

classify = functools.partial(classification, credentials=BLOCK)


class Market:
    """Accounts whose facts a test changes between runs. The prose differs every time."""

    def __init__(self, emulator, folder):
        self.folder, self.facts, self.counter = folder, {}, itertools.count()
        emulator.configure(responder=self.answer)

    def answer(self, question):
        facts = next(facts for name, facts in self.facts.items() if f"({name})" in question.prompt)
        if facts is None:
            return Answer(error="The search failed.")
        return default_answer("", question.schema) | {"brief": f"Take {next(self.counter)}."} | facts

    def run(self, pipeline=research, **facts):
        self.facts = {f"steady{n}": {} for n in range(10)} | facts
        (path := self.folder / "accounts.csv").write_text(
            "company,domain\n" + "".join(f"Firm,{name}\n" for name in self.facts)
        )
        changes = pipeline(str(path), str(self.folder / "out"), credentials=BLOCK)
        return [tuple(filter(None, change.values())) for change in changes]


@pytest.fixture
def market(cargo, cargo_emulator, tmp_path):
    return Market(cargo_emulator, tmp_path)


WEAK, STRONG = {"fit": "weak"}, {"fit": "strong"}


def test_each_research_run_asks_afresh_and_reports_only_real_changes(market, cargo_emulator):
    signals = ["layoffs", "new leader"]
    assert len(market.run(a=WEAK, b={"signals": signals}, gone=WEAK, flaky=WEAK)) == 14
    assert market.run(a=STRONG, b={"signals": signals[::-1]}, added=WEAK, flaky=None) == [
        ("a", "changed", "fit", "weak", "strong"),
        ("added", "new"),
        ("flaky", "unanswered"),
        ("gone", "removed"),
    ]
    assert len(cargo_emulator.ledger()) == 28
    assert market.run(a=STRONG, b={"signals": signals}, added=WEAK, flaky=STRONG) == [
        ("flaky", "changed", "fit", "weak", "strong")
    ]
    assert all(line["cargo_answer"]["sources"] for line in read_lines(market.folder / "out")[:14])


@pytest.mark.parametrize("inside_a_parent", [False, True])
def test_a_retry_after_the_output_pays_nothing_and_reports_the_same(market, cargo_emulator, inside_a_parent):
    market.run(a=WEAK)
    attempts = []

    @flow
    def child(accounts, folder, credentials):
        attempts.append(research.fn(accounts, folder, credentials=credentials))
        if len(attempts) == 1:
            raise RuntimeError("After the files were written.")
        return attempts[-1]

    parent = flow(lambda accounts, folder, credentials: child(accounts, folder, credentials), retries=1)
    retried = parent if inside_a_parent else child.with_options(retries=1)
    assert market.run(retried, a=STRONG) == [("a", "changed", "fit", "weak", "strong")]
    assert attempts[0] == attempts[1]
    assert len(cargo_emulator.ledger()) == 22
    assert len(list((market.folder / "out").iterdir())) == 4


def test_a_change_seen_by_a_run_that_failed_is_reported_by_the_next(market, monkeypatch):
    market.run(a=WEAK)
    with monkeypatch.context() as patch:
        patch.delattr(RunHistory, "report_changes")
        with pytest.raises(AttributeError):
            market.run(research.with_options(retries=0), a=STRONG)
    assert market.run(a=STRONG) == [("a", "changed", "fit", "weak", "strong")]


def test_a_long_table_of_changes_shows_every_kind_and_names_the_rest(market):
    market.run(**{f"firm{n}": WEAK for n in range(60)}, gone=WEAK)
    runs = []

    def pipeline(*args, **options):
        runs.append(research(*args, **options, return_state=True))
        return runs[0].result()

    assert len(market.run(pipeline, **{f"firm{n}": STRONG for n in range(60)}, added=WEAK)) == 62
    shown = until(lambda: artifacts(runs[0].state_details.flow_run_id).get("changes"))["data"]
    assert "<td>added</td><td>new</td>" in shown
    assert "<td>gone</td><td>removed</td>" in shown
    assert f"12 more in {max((market.folder / 'out').glob('*.changes.csv'))}" in shown


def paid_leads(emulator):
    return [charge.prompt for charge in emulator.ledger() if charge.prompt.endswith("Hello")]


def test_classification_pays_only_for_new_rows_and_lists_the_failed(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(
        responder=after_the_gate(lambda q: Answer(error="Overloaded.") if "Bad" in q.prompt else None)
    )
    names = ["Bad", *(f"Firm {n}" for n in range(30))]
    classify(write_leads(tmp_path / "leads.csv", names), str(tmp_path / "out"))
    classify(write_leads(tmp_path / "leads.csv", ["New", *names]), str(tmp_path / "out"))
    assert len(paid_leads(cargo_emulator)) == len(set(paid_leads(cargo_emulator))) == 32
    table = read_csv(tmp_path / "out/classified.csv")
    assert [row["Company"] for row in table if row["cargo_answer.intent"]] == ["New", *names[1:]]
    failed = read_csv(tmp_path / "out/failed.csv")
    assert [(row["Company"], row["cargo_error"]) for row in failed] == [("Bad", "Overloaded.")]


def test_classification_retries_failed_leads_and_takes_corrections_when_asked(
    cargo, cargo_emulator, tmp_path
):
    cargo_emulator.configure(
        responder=after_the_gate(lambda q: Answer(error="Overloaded.") if "Bad" in q.prompt else None)
    )
    leads = write_leads(tmp_path / "leads.csv", ["Bad", "Good"])
    with pytest.raises(BatchError, match="Set retry_failed"):
        classify(leads, str(tmp_path))
    cargo_emulator.configure(responder=None)
    (tmp_path / "fixes.csv").write_text("Company,Title,Message,cargo_answer.reason\nGood,CTO,Hello,Known\n")
    classify(leads, f"{tmp_path}\n", retry_failed=True, corrections=str(tmp_path / "fixes.csv"))
    bad, good = read_csv(tmp_path / "classified.csv")
    assert (bad["cargo_status"], good["cargo_answer.reason"]) == ("success", "Known")
    assert len(paid_leads(cargo_emulator)) == 3


def test_classification_stops_at_its_cap_with_both_files_written(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(credits_per_answer=0.1)
    leads, job = write_leads(tmp_path / "leads.csv", range(50)), str(uuid.uuid4())
    with pytest.raises(BatchError, match="cap"):
        classify(leads, str(tmp_path), job=job, max_credits=3)
    assert len(paid_leads(cargo_emulator)) == 30
    assert (len(read_csv(tmp_path / "classified.csv")), read_csv(tmp_path / "failed.csv")) == (50, [])
    [event] = events("cargo.batch", f"cargo.job.{job}")
    assert (event["event"], event["payload"]["counts"]["not_sent"]) == ("cargo.batch.cap-reached", 20)


def test_a_declined_spend_sends_only_the_sample(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(credits_per_answer=0.5)
    leads = write_leads(tmp_path / "leads.csv", range(50))

    def decline():
        paused = {"state": {"type": {"any_": ["PAUSED"]}}, "deployment_id": {"is_null_": True}}
        [run] = until(lambda: post("/flow_runs/filter", flow_runs=paused), 90)
        until(lambda: len(post(f"/flow_runs/{run['id']}/input/filter", prefix="paused", limit=5)) == 2)
        resume_flow_run(run["id"], run_input={"decision": "decline"})

    with ThreadPoolExecutor() as pool:
        declining = pool.submit(contextvars.copy_context().run, decline)
        state = classify(leads, str(tmp_path), return_state=True)
        declining.result()
    assert state.is_cancelled()
    assert len(paid_leads(cargo_emulator)) == 20


def test_a_packed_classification_shows_its_audit_on_the_runs_page(cargo, cargo_emulator, tmp_path):
    def responder(question):
        answer = default_answer(question.prompt, question.schema)
        return answer | {"urgency": "high" if question.pack_size > 1 and "77" in question.prompt else "low"}

    cargo_emulator.configure(responder=responder)
    leads = write_leads(tmp_path / "leads.csv", range(1000))
    # With no knowledge, whose random uuid would give the audit another sample each time.
    spec = yaml.safe_load(Path("blocks/agents/classifier.yaml").read_text()) | {"knowledge": [], "gate": None}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    state = classify(leads, str(tmp_path), str(tmp_path / "spec.yaml"), pack=10, return_state=True)

    result, shown = state.result(), artifacts(state.state_details.flow_run_id)
    assert (result.counts["success"], result.audit.passed) == (1000, True)
    assert len(cargo_emulator.ledger()) < 350
    assert "in packs of 10; if their audit fails" in shown["estimate"]["description"]
    for fact in (
        "Passed 10",
        f"{result.audit.bound:.1%}",
        "Credits saved",
        result.audit.disagreements[0].single[:9],
    ):
        assert html.escape(fact) in shown["summary"]["data"]


def test_a_classifier_that_fails_its_gate_classifies_nothing(cargo, cargo_emulator, tmp_path):
    cargo_emulator.configure(responder=lambda q: {"intent": "buy", "urgency": "low", "reason": "Always."})
    state = classify(write_leads(tmp_path / "leads.csv", "ab"), str(tmp_path), return_state=True)
    assert isinstance(state.result(raise_on_failure=False), GateError)
    assert paid_leads(cargo_emulator) == []
    assert "Failed: 6 of 24" in artifacts(state.state_details.flow_run_id)["gate"]["description"]


@pytest.fixture
def monitor(cargo, cargo_emulator, tmp_path):
    """The first reply is quiet, the second a finding, the third a failure, and the rest quiet."""
    finding = {"account": "Acme", "what_happened": "Private news", "source": "https://example.com"}
    answers = iter([{"findings": []}, {"findings": [finding]}, Answer(error="Overloaded.")])
    cargo_emulator.configure(responder=lambda question: next(answers, {"findings": []}))
    name = uuid.uuid4().hex

    def run(action="watch", **options):
        return heartbeat(action, name, str(tmp_path / "out"), credentials=BLOCK, **options)

    run()
    cargo_emulator.advance(2 * 900 + 1)
    run.name = name
    return run


def test_a_lost_variable_repeats_no_chat_event_or_line(monitor, cargo_emulator, tmp_path):
    resource = f"cargo.monitor.{monitor.name}"
    replies = monitor().replies
    assert (len(replies), monitor().replies) == (3, [])
    [finding] = events("cargo.heartbeat.finding", resource)
    assert finding["payload"]["message"] == replies[1].message_uuid
    assert "Private" not in str(finding)
    assert Variable.unset(f"cargo-heartbeat-{monitor.name}-{cargo_emulator.workspace_uuid[:8]}")
    assert not monitor().started
    assert monitor("stop", spec="missing.yaml").chat_uuid is None
    kinds = sorted(event["event"].split(".")[-1] for event in events("cargo.heartbeat", resource, 4))
    assert kinds == ["ended", "failed", "finding", "started"]
    assert monitor().chat_uuid is None
    cargo_emulator.advance(9000)
    assert len(read_lines(tmp_path / "out")) == len(cargo_emulator.ledger()) == 3


def test_a_monitors_page_has_findings_as_rows_and_credits_and_names_the_rest(monitor, cargo_emulator):
    cargo_emulator.advance(11 * 900)
    state = monitor(return_state=True)
    shown = artifacts(state.state_details.flow_run_id)
    assert "<td>Acme</td><td>Private news</td><td>https://example.com</td>" in shown["heartbeat"]["data"]
    assert "4 more in" in shown["heartbeat"]["data"]
    assert "{" not in shown["heartbeat"]["data"]
    for topic in ("heartbeat", "credits"):
        hidden = cargo_emulator.quirks.null_usage
        paid = "14 messages of unknown cost" if hidden else f" {cargo_emulator.spent():g} credits"
        assert paid in shown[topic]["description"].replace("<br>", "")


@pytest.mark.parametrize("refuses", ["a window over 14 days", "every look-up"])
def test_a_finding_is_delivered_whatever_prefect_says_to_the_look_up(monitor, monkeypatch, refuses):
    read, windows = PrefectClient.read_events, []

    async def limited(client, filter, limit):
        windows.append((filter.occurred.until - filter.occurred.since).days)
        if windows[-1] >= 14 or refuses == "every look-up":
            await client.request("POST", "/events/filter", json={"limit": -1})
        return await read(client, filter, limit)

    monkeypatch.setattr(PrefectClient, "read_events", limited)
    assert len(monitor().replies) == 3
    assert events("cargo.heartbeat.finding", f"cargo.monitor.{monitor.name}")
    assert max(windows) < 14


def test_a_folder_that_cannot_be_made_does_not_keep_a_monitor_from_stopping(
    monitor, cargo_emulator, tmp_path
):
    (tmp_path / "file").touch()
    with pytest.raises(CargoError, match="no longer spends"):
        heartbeat("stop", monitor.name, str(tmp_path / "file/out"), credentials=BLOCK)
    cargo_emulator.advance(9000)
    monitor()
    assert len(read_lines(tmp_path / "out")) == len(cargo_emulator.ledger()) == 3


def test_two_workers_start_one_chat_and_share_out_its_replies(cargo, cargo_emulator):
    cargo_emulator.add_agent("Monitor", heartbeat={"intervalMinutes": 1, "maxMessages": 50, "prompt": None})
    cargo_emulator.configure(round_trip=0.05)

    @flow
    def both():
        return tasks.watch_heartbeat.map(cargo, "Monitor", ["Begin."] * 2, name="pair").result()

    results = both()
    cargo_emulator.advance(121)
    results += both()
    assert sum(result.started for result in results) == 1
    assert sum(len(result.replies) for result in results) == len(cargo_emulator.ledger()) == 3


@pytest.mark.parametrize("bad", [{"name": "Two words"}, {"name": "x", "action": "halt"}])
def test_a_bad_monitor_option_is_refused_before_any_write(cargo, cargo_emulator, bad):
    with pytest.raises(InputError):
        flow(lambda: tasks.watch_heartbeat(cargo, "Monitor", "Begin.", **bad))()
    assert cargo_emulator.writes() == []
