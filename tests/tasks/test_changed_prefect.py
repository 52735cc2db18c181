"""If Prefect changes an undocumented detail that retries depend on, nothing is sent."""

import pytest
from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import ContextModel
from prefect.task_runners import ProcessPoolTaskRunner

from cargo_prefect import CargoError, tasks
from cargo_prefect.tasks import runs


def test_contexts_that_hide_the_outer_ones_stop_a_task(prefect_server, cargo, cargo_emulator, monkeypatch):
    tokens = {}

    def enter(context):
        tokens[id(context)] = context.__var__.set(context)
        return context

    def leave(context, *error):
        context.__var__.reset(tokens.pop(id(context)))

    for kind in (runs.FlowRunContext, runs.TaskRunContext):
        assert kind.__enter__ is ContextModel.__enter__
        monkeypatch.setattr(kind, "__enter__", enter)
        monkeypatch.setattr(kind, "__exit__", leave)
    runs._check_outer_works.cache_clear()

    with pytest.raises(CargoError, match="A retry could then pay again"):
        flow(lambda: tasks.ask(cargo, "Scorer", "Hello"))()
    assert cargo_emulator.ledger() == []


def test_a_nested_task_with_no_parent_named_is_stopped(prefect_server, cargo, cargo_emulator, monkeypatch):
    monkeypatch.setattr("prefect.tasks._infer_parent_task_runs", lambda **arguments: [])

    @task(cache_policy=NO_CACHE)
    def outer():
        tasks.ask(cargo, "Scorer", "Hello")

    with pytest.raises(CargoError, match="A retry could then pay again"):
        flow(lambda: outer(), task_runner=ProcessPoolTaskRunner(max_workers=1))()
    assert cargo_emulator.ledger() == []
