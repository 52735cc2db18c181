"""What a type checker must infer, and refuse. `make lint` checks this file; nothing runs it."""

from typing import assert_type

from pydantic import BaseModel

from cargo_prefect import BatchResult, CargoAgent, tasks


class Fit(BaseModel):
    score: int


async def use() -> None:
    agent = await CargoAgent.aload("scorer")
    assert_type(tasks.ask(agent.credentials, "Scorer", "Hello", output_schema=Fit).data, Fit)
    assert_type(agent.ask("Hello", output_schema=Fit).data, Fit)
    assert_type((await agent.aask("Hello", output_schema=Fit)).data, Fit)
    assert_type(agent.run_batch("in.csv", prompt="{a}", job="j", output_schema=Fit), BatchResult[Fit])
    agent.run_batch("in.csv", prompt="{a}", job="j", max_credit=5)  # type: ignore[call-arg]
