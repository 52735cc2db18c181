"""A flow that the end-to-end test runs, and kills, as a process of its own."""

import sys
from typing import Literal

from prefect import flow
from pydantic import BaseModel

from cargo_prefect import CargoCredentials
from cargo_prefect.tasks import attach_knowledge, create_agent_from_template, deploy_agent, run_batch

PROMPT = "Classify {Security} ({Symbol}), in {GICS Sub-Industry}"


class Listing(BaseModel):
    buyer: Literal["business", "consumer", "government"]
    reason: str


@flow
def classify(source: str, job: str) -> None:
    cargo = CargoCredentials.from_env()
    agent = create_agent_from_template(cargo, "master_agent", name="Classifier", model="gpt-6-luna")
    attach_knowledge(cargo, agent, ["buyers.md"])
    agent = deploy_agent(cargo, agent)
    result = run_batch(
        cargo, agent, source, prompt=PROMPT, output_schema=Listing, job=job, to="out.csv", settle=2
    )
    print(result.summary())


if __name__ == "__main__":
    classify(*sys.argv[1:])
