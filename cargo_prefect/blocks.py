"""Prefect blocks. Prefect imports this module whenever it starts, so it imports little itself."""

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from cargo_prefect.credentials import CargoBlock, CargoCredentials
lazy from cargo_prefect import tasks
lazy from cargo_prefect.tasks import aio

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from typing import Any, Concatenate

    from cargo_prefect.api.agents import AgentRef
    from cargo_prefect.api.client import CargoClient
    from cargo_prefect.batch.options import BatchRequest
    from cargo_prefect.batch.result import BatchResult
    from cargo_prefect.tasks import chat

    type Async[R] = Coroutine[Any, Any, R]

    # For type checkers only, these give each method its task's parameters, less the credentials and agent.
    def _method[**P, R](
        function: Callable[Concatenate[CargoClient, AgentRef, P], Async[R]],
    ) -> Callable[Concatenate[CargoAgent, P], R]: ...

    def _async_method[**P, R](
        function: Callable[Concatenate[CargoClient, AgentRef, P], R],
    ) -> Callable[Concatenate[CargoAgent, P], R]: ...

    def _task_of[**P, AnswerT: BaseModel = Any](
        request: Callable[Concatenate[AgentRef, P], BatchRequest[AnswerT]],
    ) -> Callable[Concatenate[CargoClient, AgentRef, P], Async[BatchResult[AnswerT]]]: ...


__all__ = ["CargoAgent", "CargoCredentials"]


class CargoAgent(CargoBlock):
    """A saved handle on one Cargo agent, with the credentials to reach it.

    Args:
        credentials: The credentials of the agent's workspace.
        agent: The agent's name or UUID.

    Example:
        ```python
        from cargo_prefect import CargoAgent

        reply = CargoAgent.load("BLOCK_NAME").ask("What changed this week?")
        ```
    """

    _block_type_name = "Cargo Agent"
    _block_type_slug = "cargo-agent"

    credentials: CargoCredentials = Field(
        title="Credentials", description="The credentials of the agent's workspace."
    )
    agent: str = Field(description="The agent's name or UUID.")

    if TYPE_CHECKING:
        ask = _method(chat.ask)
        run_batch = _method(_task_of(BatchRequest))
        aask = _async_method(chat.ask)
        arun_batch = _async_method(_task_of(BatchRequest))
    else:

        def ask(self, text, **options):
            """Run the `ask` task on this agent.

            Args:
                text: The message.
                **options: Any other argument of `cargo_prefect.tasks.ask`.
            """
            return tasks.ask(self.credentials, self.agent, text, **options)

        def run_batch(self, records, **options):
            """Run the `run_batch` task on this agent.

            Args:
                records: The rows, in any form that the task takes.
                **options: Any other argument of `cargo_prefect.tasks.run_batch`.
            """
            return tasks.run_batch(self.credentials, self.agent, records, **options)

        async def aask(self, text, **options):
            """Run the `ask` task on this agent, in an async flow.

            Args:
                text: The message.
                **options: Any other argument of `cargo_prefect.tasks.ask`.
            """
            return await aio.ask(self.credentials, self.agent, text, **options)

        async def arun_batch(self, records, **options):
            """Run the `run_batch` task on this agent, in an async flow.

            Args:
                records: The rows, in any form that the task takes.
                **options: Any other argument of `cargo_prefect.tasks.run_batch`.
            """
            return await aio.run_batch(self.credentials, self.agent, records, **options)
