"""Prefect blocks. Prefect imports this module whenever it starts, so it imports little itself."""

from typing import TYPE_CHECKING, Any

from prefect.blocks.core import Block
from pydantic import ConfigDict, Field, model_validator

from cargo_prefect.credentials import CargoCredentials, refuse_unknown_fields

if TYPE_CHECKING:
    from cargo_prefect.batch.result import BatchResult
    from cargo_prefect.chat.wait import Reply
    from cargo_prefect.records import Records

__all__ = ["CargoAgent", "CargoCredentials"]


class CargoAgent(Block):
    """A saved handle on one Cargo agent, with the credentials to reach it.

    Example:
        ```python
        from cargo_prefect import CargoAgent

        reply = CargoAgent.load("BLOCK_NAME").ask("What changed this week?")
        ```
    """

    _block_type_name = "Cargo Agent"
    _block_type_slug = "cargo-agent"
    model_config = ConfigDict(hide_input_in_errors=True)

    credentials: CargoCredentials = Field(
        title="Credentials", description="The credentials of the agent's workspace."
    )
    agent: str = Field(description="The agent's name or UUID.")

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        return refuse_unknown_fields(cls, data)

    def ask(self, text: str, **options: Any) -> "Reply":
        """Run the `ask` task on this agent."""
        from cargo_prefect import tasks

        reply: Reply = tasks.ask(self.credentials, self.agent, text, **options)
        return reply

    def run_batch(self, records: "Records | BatchResult", **options: Any) -> "BatchResult":
        """Run the `run_batch` task on this agent."""
        from cargo_prefect import tasks

        result: BatchResult = tasks.run_batch(self.credentials, self.agent, records, **options)
        return result

    async def aask(self, text: str, **options: Any) -> "Reply":
        """`ask`, for async flows."""
        from cargo_prefect.tasks import aio

        reply: Reply = await aio.ask(self.credentials, self.agent, text, **options)
        return reply

    async def arun_batch(self, records: "Records | BatchResult", **options: Any) -> "BatchResult":
        """`run_batch`, for async flows."""
        from cargo_prefect.tasks import aio

        result: BatchResult = await aio.run_batch(self.credentials, self.agent, records, **options)
        return result
