"""Making a call that creates or spends happen once, however often its task or flow is retried.

Cargo takes no idempotency key. So each call notes its intent before it sends and its result afterwards. A
retry that finds a result returns it, and one that finds only the intent looks on Cargo before it sends.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from cargo_prefect.api.agents import Agent
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.errors import APIError, InputError, OutcomeUnknownError, UnavailableError
from cargo_prefect.api.once import create_once
from cargo_prefect.api.polling import (
    Polling,
    message_pause,
)
from cargo_prefect.api.secrets import mask
from cargo_prefect.chat.handle import digest
from cargo_prefect.tasks.ancestry import unseen_attempts
from cargo_prefect.tasks.calls import Notes, call_key, lasting_notes
from cargo_prefect.tasks.scope import TaskScope

_CLOCK_MARGIN = 5.0


class GoneError(Exception):
    """What an earlier attempt made no longer stands, so the call must be made again."""


async def _certain(client: CargoClient, saved: Any) -> bool | None:
    return True


@dataclass
class CallRecovery[T]:
    """How a retry gets back the result of a call."""

    load: Callable[[Any], Awaitable[T]]
    """Turns a saved result back into the result. May raise GoneError."""
    save: Callable[[T], Any] = attrgetter("uuid")
    """The JSON value to keep of a result."""
    search: Callable[[CargoClient, float], Awaitable[list[str]]] | None = None
    """The saved forms of what the call may have made since a time. None if Cargo keeps no trace of it."""
    confirm: Callable[[CargoClient, str], Awaitable[bool | None]] = _certain
    """Whether one of those is what the call makes, or None if that cannot be told yet."""
    repeatable: bool = False
    """Whether a call that cannot be searched for is harmless to repeat when its outcome is unknown."""


class TaskCall:
    """One call of a task, together with its retries."""

    def __init__(self, client: CargoClient, scope: TaskScope, notes: Notes, name: str, key: str) -> None:
        self._client, self._scope, self._notes, self._name = client, scope, notes, name
        self.key = key
        self.intent: dict[str, Any] | None = None
        """Set while the call may have reached Cargo and its result is not known."""

    @classmethod
    async def identify(
        cls, client: CargoClient, scope: TaskScope, name: str, arguments: dict[str, Any]
    ) -> TaskCall:
        """The call that the task `name` is making with these arguments."""
        stable = {key: value.uuid if isinstance(value, Agent) else value for key, value in arguments.items()}
        call = digest(name, (await client.get_workspace()).uuid, mask(stable))
        unseen = await unseen_attempts(scope.attempts)
        key = digest(call, await asyncio.to_thread(call_key, scope, call, unseen))
        return cls(client, scope, lasting_notes(scope), name, key)

    async def once[T](
        self, create: Callable[[], Awaitable[T]], recovery: CallRecovery[T], settle: float
    ) -> T:
        """Return what an earlier attempt made, or else `create` it."""
        earlier = await asyncio.to_thread(self._notes.read, self.key)
        if "result" in earlier:
            try:
                return await recovery.load(earlier["result"])
            except GoneError:
                for name in list(earlier):
                    await asyncio.to_thread(self._notes.remove, self.key, name)
                earlier = {}
        self.intent = earlier.get("intent")
        in_doubt = self.intent is not None and not recovery.repeatable

        async def attempt() -> T:
            nonlocal in_doubt
            if in_doubt:
                in_doubt = False
                raise OutcomeUnknownError(
                    f"An earlier attempt of {self._name} got no reply and may have been billed, so it is not "
                    "sent again. Start a new flow run to repeat it."
                )
            return await self._send(create, recovery)

        async def look() -> T | None:
            saved = await self.find(self._client, recovery, settle)
            return None if saved is None else await recovery.load(saved)

        made = await (create_once(attempt, look, settle) if recovery.search else attempt())
        await self._note(self.key, "result", recovery.save(made))
        self.intent = None
        return made

    async def find[T](self, client: CargoClient, recovery: CallRecovery[T], patience: float) -> str | None:
        """Look on Cargo for what the call made. Raises if that is still unclear after `patience` seconds."""
        if self.intent is None or recovery.search is None:
            return None
        others, since = self.intent["others"], self.intent["since"]
        async for _ in Polling(patience, lambda waited: 4 * message_pause(waited)):
            unclear = []
            for saved in await recovery.search(client, since):
                if saved not in others:
                    if (verdict := await recovery.confirm(client, saved)) is None:
                        unclear.append(saved)
                    elif verdict and await self._claim(saved):
                        return saved
                    else:
                        others.append(saved)
            if not unclear:
                return None
        raise OutcomeUnknownError(
            f"{self._name} got no reply, and Cargo does not show if it made {', '.join(unclear)}. "
            "Nothing was sent again. Retry the run later, or start a new one to repeat the call."
        )

    async def _send[T](self, create: Callable[[], Awaitable[T]], recovery: CallRecovery[T]) -> T:
        if self.intent is None:
            since = self._client.now() - _CLOCK_MARGIN
            intent = {
                "since": since,
                "others": await recovery.search(self._client, since) if recovery.search else [],
            }
            await asyncio.to_thread(self._notes.add, self.key, "intent", intent)
            self.intent = intent
        self._scope.raise_if_stopped()
        try:
            made = await create()
        except (APIError, InputError, UnavailableError) as error:
            if not _follows_lost_reply(error):  # Nothing was made, so a retry need not look or wait.
                self.intent = None
                await asyncio.to_thread(self._notes.remove, self.key, "intent")
            raise
        if recovery.search and not await self._claim(recovery.save(made)):
            raise OutcomeUnknownError(f"An equal call of {self._name}, which got no reply, took this result.")
        return made

    async def _claim(self, saved: str) -> bool:
        """Whether this call gets a result that an equal call could find too."""
        return await self._note("owner", digest(saved), self.key)

    async def _note(self, group: str, name: str, value: Any) -> bool:
        try:
            return await asyncio.to_thread(self._notes.add, group, name, value)
        except Exception as error:  # The result is paid for, and the intent still guards a retry.
            self._scope.log.warning("Could not note the result of %s in Prefect: %r", self._name, error)
            return True


def _follows_lost_reply(error: BaseException | None) -> bool:
    """Whether `error` was raised while looking for the result of a request that got no reply."""
    while error and not isinstance(error, OutcomeUnknownError):
        error = error.__context__
    return error is not None
