import csv
import json
import os
import time
from pathlib import Path

import httpx
from prefect import get_client
from prefect.events.worker import EventsWorker

from flows.examples.responder import respond

ROOT = Path(__file__).parents[2]
BLOCK = f"cargo-{os.getpid()}"
"""The name of the credentials block. Each worker has its own, since they share a Prefect server."""


def is_gate(question):
    return question.agent_name.startswith("cargo-prefect evaluation")


def after_the_gate(responder):
    """A responder that leaves the classifier's gate to the example's."""
    return lambda question: respond(question) if is_gate(question) else responder(question)


def until(look, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.2)
    return found


def post(path, **body):
    with get_client(sync_client=True) as client:
        return client.request("POST", path, json=body).json()


def artifacts(flow_run):
    """A run's artifacts by their topics, without the line breaks that fit them to the page."""
    found = post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [str(flow_run)]}})
    found = json.loads(json.dumps(found).replace("<br>", ""))
    return {artifact["metadata_"]["cargo"]: artifact for artifact in found if artifact["metadata_"]}


def stored_events(prefix, resource=None, since=None):
    wanted = {"event": {"prefix": [prefix]}} | ({"resource": {"id": [resource]}} if resource else {})
    if since:
        wanted["occurred"] = {"since": since.isoformat()}
    pages = [post("/events/filter", filter=wanted, limit=50)]
    while following := pages[-1]["next_page"]:
        pages.append(httpx.get(following, trust_env=False).json())
    return [event for page in pages for event in page["events"]]


def events(prefix, resource=None, at_least=1):
    EventsWorker.instance().wait_until_empty()
    return until(lambda: len(found := stored_events(prefix, resource)) >= at_least and found)


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def read_lines(folder):
    return [
        json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()
    ]


def write_leads(path, companies):
    path.write_text("Company,Title,Message\n" + "".join(f"{name},CTO,Hello\n" for name in companies))
    return str(path)
