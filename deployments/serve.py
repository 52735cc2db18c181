"""Run the scheduled deployments of prefect.yaml from this one process, with no work pool or worker."""

import os
from pathlib import Path

import yaml
from prefect import serve
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron

HERE = Path(__file__).resolve().parent


def scheduled_deployments() -> list[RunnerDeployment]:
    return [
        RunnerDeployment.from_entrypoint(
            entry["entrypoint"],
            name=entry["name"],
            parameters=entry.get("parameters"),
            schedules=[Cron(each["cron"], timezone=each["timezone"]) for each in entry["schedules"]],
            concurrency_limit=ConcurrencyLimitConfig(**entry["concurrency_limit"]),
        )
        for entry in yaml.safe_load((HERE / "prefect.yaml").read_text())["deployments"]
        if entry.get("schedules")
    ]


if __name__ == "__main__":
    os.chdir(HERE.parent)
    serve(*scheduled_deployments())
