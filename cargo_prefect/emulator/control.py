"""Starting an emulator, and steering it from a test."""

import pickle
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from threading import Lock
from typing import Any, Self, TypedDict, Unpack, cast

from . import catalog, operations
from .answers import Responder
from .faults import Fault
from .packs import PackFaults
from .quirks import Quirks
from .server import Server
from .state import EmulatorState
from .world import Charge, Json, RequestRecord, Settings


class Options(TypedDict, total=False):
    latency: float
    """Median seconds of an answer."""
    latency_sigma: float
    round_trip: float
    """Seconds added to every reply."""
    indexing_delay: float
    credits: float
    """The remaining balance."""
    credits_per_answer: float | None
    """The model cost of every answer, in place of tokens times price."""
    rate_limit: float | None
    """Requests a second."""
    sliding_rate_limit: bool
    """Whether `rate_limit` holds for every sliding second, and so is no token bucket."""
    quirks: Quirks | None
    pack_faults: PackFaults
    seed: int


class Changes(Options, total=False):
    responder: Responder | None


class Controls(ABC):
    """What `Emulator` and `EmulatorProcess` have in common."""

    url: str
    token: str
    workspace_uuid: str

    @abstractmethod
    def start(self) -> Self: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def _call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function(world, *arguments)` wherever the world is."""

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def env(self) -> dict[str, str]:
        """The vendor's environment variables, pointing here."""
        return {
            "CARGO_API_TOKEN": self.token,
            "CARGO_BASE_URL": self.url,
            "CARGO_WORKSPACE_UUID": self.workspace_uuid,
        }

    @property
    def quirks(self) -> Quirks:
        return self._call(operations.get_quirks)

    def configure(self, **changes: Unpack[Changes]) -> None:
        """Changes options while the emulator runs.

        Args:
            **changes: Any of the options that `Emulator` takes, except `port`.
        """
        self._call(operations.configure, changes)

    def revoke_token(self) -> None:
        self._call(operations.set_token_revoked, True)

    def restore_token(self) -> None:
        self._call(operations.set_token_revoked, False)

    def add_agent(self, name: str, *, deploy: bool = True, **fields: Any) -> Json:
        """Makes an agent without a request, and returns it as Cargo's JSON.

        Args:
            name: The agent's name.
            deploy: Whether it gets a deployed release, without which it cannot answer.
            **fields: A release's fields as Cargo names them, such as `systemPrompt` and
                `languageModelSlug`.
        """
        return deepcopy(self._call(operations.add_agent, name, deploy, deepcopy(fields)))

    def add_template(self, slug: str, **fields: Any) -> Json:
        """Makes a private agent template.

        Args:
            slug: The template's slug.
            **fields: Its settings, as Cargo names them.
        """
        return deepcopy(self._call(catalog.add_template, slug, deepcopy(fields)))

    def add_connector(self, integration_slug: str, *, use_credits: bool = True) -> Json:
        """Makes a connector.

        Args:
            integration_slug: Its service, such as "openAi".
            use_credits: False gives it the customer's own key, so that its models cost 0 credits.
        """
        return deepcopy(self._call(catalog.add_connector, integration_slug, use_credits))

    def add_memory(self, content: str, *, agent_uuid: str | None = None) -> Json:
        """Makes a memory, which the API has no route for.

        Args:
            content: What is remembered.
            agent_uuid: The agent whose memory it is. Without it, it is the user's.
        """
        return deepcopy(self._call(operations.add_memory, content, agent_uuid))

    def inject(self, fault: Fault) -> None:
        """Arms a fault. When several match a request, the earliest that fires has it.

        Args:
            fault: What fails, where and how often.
        """
        self._call(operations.inject, fault)

    def clear_faults(self) -> None:
        self._call(operations.clear_faults)

    def requests(self, route: str | None = None) -> list[RequestRecord]:
        """Every request that arrived.

        Args:
            route: Only those for this route, such as "GET ai/messages/{uuid}".
        """
        return self._call(operations.requests, route)

    def writes(self) -> list[str]:
        """The routes of the requests that changed something, in order."""
        return self._call(operations.writes)

    def clear_requests(self) -> None:
        """Empties `requests()` and `writes()`."""
        self._call(operations.clear_requests)

    def ledger(self) -> list[Charge]:
        """One charge for each message, heartbeat or batch record, from the moment that it is accepted."""
        return self._call(operations.ledger)

    def spent(self) -> float:
        return self._call(operations.spent)

    def advance(self, seconds: float) -> None:
        """Moves the clock behind answers, heartbeats, indexing, late requests and download links.

        Args:
            seconds: How far to move it.
        """
        self._call(operations.advance, seconds)


class Emulator(Controls):
    """A local Cargo, served from a thread of this process.

    with Emulator(latency=0.2) as cargo:
        agent = cargo.add_agent("Scorer")
        httpx.get(f"{cargo.url}/v1/ai/agents/list", headers={"Authorization": f"Bearer {cargo.token}"})

    Args:
        responder: A function from a `Question` to its answer: text, a dict, an `Answer`, or None for the
            default.
        port: The port on loopback. 0 takes a free one.
        **options: Such as `latency`, `credits`, `rate_limit` and `quirks`; `Options` lists them all.
    """

    def __init__(
        self, responder: Responder | None = None, *, port: int = 0, **options: Unpack[Options]
    ) -> None:
        self._world = EmulatorState(Settings(responder))
        self._port = port
        self._server: Server | None = None
        self.token, self.workspace_uuid = self._world.token, self._world.workspace_uuid
        catalog.furnish(self._world)
        self.configure(**options)

    def start(self) -> Self:
        if self._server is None:
            self._server = Server(self._world, self._port)
            self._server.start()
            self.url = self._server.url
        return self

    def stop(self) -> None:
        if self._server is not None:
            self._server.stop()
            self._server = None

    def _call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        with self._world.lock:
            self._world.tick()
            return function(self._world, *arguments)


class EmulatorProcess(Controls):
    """An emulator in a child process, so that its CPU time is not the caller's. It ends with its parent.

    Args:
        port: The port on loopback. 0 takes a free one.
        **options: As for `Emulator`, but a responder cannot be given.
    """

    pid: int

    def __init__(self, *, port: int = 0, **options: Unpack[Options]) -> None:
        Settings(**cast(Json, options))  # A misspelt option fails here, not in the child.
        self._options = {"port": port, **options}
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = Lock()

    def start(self) -> Self:
        if self._child is None:
            command = [sys.executable, "-m", "cargo_prefect.emulator"]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.pid = self._child.pid
            self.url, self.token, self.workspace_uuid = self._exchange(self._options)
        return self

    def stop(self) -> None:
        if self._child is not None:
            self._child.kill()
            with suppress(BrokenPipeError):
                self._child.communicate()
            self._child = None

    def configure(self, **changes: Unpack[Changes]) -> None:
        """Changes options while the emulator runs.

        Args:
            **changes: As for `Emulator.configure`, but a responder cannot be given.
        """
        if "responder" in changes:
            raise TypeError("A responder runs in this process: use Emulator, not EmulatorProcess.")
        super().configure(**changes)

    def _call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return cast(T, self._exchange((function, arguments)))

    def _exchange(self, message: object) -> Any:
        child = self._child
        if child is None or child.stdin is None or child.stdout is None:
            raise RuntimeError("The emulator's process is not running.")
        try:
            with self._lock:
                child.stdin.write(pickle.dumps(message))
                child.stdin.flush()
                result = pickle.load(child.stdout)
        except EOFError, BrokenPipeError:
            self.stop()
            raise RuntimeError("The emulator's process has ended; its error output says why.") from None
        if isinstance(result, Exception):
            raise result
        return result
