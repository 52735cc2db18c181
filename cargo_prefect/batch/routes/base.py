"""What a route is given, the steps that it has for one attempt, and what each step can return."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.connections import Guard
from cargo_prefect.api.errors import APIError, CargoError, NotFoundError, UnavailableError
from cargo_prefect.batch.answers import Policy
from cargo_prefect.batch.attempt import Attempt, Outcome, RunIdentity
from cargo_prefect.batch.names import Names
from cargo_prefect.batch.options import BatchRequest
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.chat.pack import pack_output
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.wait import ABOUT_THE_TOKEN, read_acknowledged

OUT_OF_CREDITS = Stop("credits", "The Cargo workspace is out of credits. Add some, then run the job again.")


@dataclass(frozen=True)
class RouteContext:
    """What the routes need to know of their run."""

    client: CargoClient
    request: BatchRequest
    identity: RunIdentity
    names: Names
    policy: Policy
    schema: OutputSchema | None
    output: JSON | None
    """The `output` setting to send with each prompt, unless the agent's own is just that."""
    uses_own_key: Callable[[], Awaitable[bool]]
    """Whether the agent's model is billed by the customer's own provider, and not by Cargo."""
    overrides: JSON = field(default_factory=dict, repr=False)
    """An evaluation's settings, which each message carries. Only the chat route can send them."""

    @property
    def timeout_error(self) -> str:
        return f"No answer within {self.request.record_timeout:g} s, so it was cancelled."

    def output_for(self, is_packed: bool) -> JSON | None:
        """The `output` setting to send with a message."""
        return pack_output(self.schema) if is_packed and self.schema else self.output

    def was_cancelled_with_its_run(self, attempt: Attempt, lasted: float) -> bool:
        """Whether another journal's attempt was cancelled too soon for that to have been its timeout."""
        return attempt.adopted and lasted < 0.9 * self.request.record_timeout

    async def read[T](self, get: Callable[[str], Awaitable[T]], uuid: str) -> T:
        """Fetch what Cargo has acknowledged. If it keeps refusing, the attempt is left for a later run."""
        try:
            return await read_acknowledged(get, uuid, self.request.settle)
        except (NotFoundError, *ABOUT_THE_TOKEN):
            raise
        except APIError as error:
            raise UnavailableError(str(error)) from None


class Landed(NamedTuple):
    """Cargo has the attempt."""

    remote: str | None


class InDoubt(NamedTuple):
    """Cargo may have it. It must be looked up."""


class NotLanded(NamedTuple):
    """It was still absent after the settle time, so it may be sent again."""


class NotTaken(NamedTuple):
    """Cargo did not act on it, for a reason that would meet any other attempt too."""

    cause: Stop | CargoError


class TooLarge(NamedTuple):
    """Cargo refused it, and may take its halves."""


class Finished(NamedTuple):
    """What each of its messages came to, in their order."""

    outcomes: list[Outcome]
    stop: Stop | None = None


class Finding(NamedTuple):
    """Something that a finished attempt has shown about the whole run."""

    stop: Stop | None
    hides_chats: bool | None = None
    """Whether other workers could not find its answered chats, if that has been tried.

    Where that is all that is wrong, the run may go on as long as its checkpoints are kept.
    """


class Delivery(ABC):
    """One attempt's way through a route. The steps are called in this order, as far as they apply."""

    @abstractmethod
    async def prepare(self) -> str | None:
        """Do what is free, and wait for the attempt's turn. Returns its chat, if it has one."""

    @abstractmethod
    async def send(self, guard: Guard) -> Landed | InDoubt | NotLanded | NotTaken | TooLarge | Finished:
        """Make the one request that spends."""

    @abstractmethod
    async def look_up(self) -> Landed | NotLanded | Finished:
        """Find out what became of a request that got no reply."""

    @abstractmethod
    async def collect(self) -> Finished:
        """Wait until Cargo has finished it, and read the outcomes."""

    @abstractmethod
    async def review(self, finished: Finished) -> Finding | None:
        """Learn from this run's own outcomes, once they are stored. There is one for each row."""

    @abstractmethod
    async def discard(self) -> None:
        """Tidy up after it is known not to have landed."""

    @abstractmethod
    def close(self) -> None:
        """Give back its share of the route's capacity."""


class Route(ABC):
    """One way of getting prompts answered."""

    capacity: int
    """The most messages in flight."""

    @abstractmethod
    def room(self, lengths: Iterator[int], rows: int) -> int:
        """How many more messages it wants now, given their lengths and how many rows each holds."""

    @abstractmethod
    def deliver(self, attempt: Attempt) -> Delivery:
        """Take on an attempt, in whatever phase."""
