"""The table of routes, and the checks on what a request carries."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from re import Pattern
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.responses import Response
from starlette.routing import compile_path

from .faults import DOWNLOAD
from .payloads import Empty
from .state import EmulatorState
from .world import Json, Refusal


@dataclass(slots=True)
class Call:
    """A request that has passed its checks. `id` is the path's parameter."""

    id: str
    query: Json
    body: Json
    content: bytes = b""
    content_type: str = ""


Result = Json | tuple[int, Json] | Response | None
Handler = Callable[[EmulatorState, Call], Result]


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    handler: Handler
    query: type
    body: type | None
    writes: bool


class InvalidPayload(Refusal):
    """A body or query of the wrong shape."""

    def __init__(self, message: str) -> None:
        super().__init__(400, message=message)


ROUTES: dict[str, Endpoint] = {}
_PATTERNS: dict[str, list[tuple[Pattern[str], Endpoint]]] = {}


def route[H: Handler](
    name: str, *, query: type = Empty, body: type | None = Empty, writes: bool | None = None
) -> Callable[[H], H]:
    """Registers a handler. `body=None` takes raw bytes; anything but a GET writes unless it says not."""

    def register(handler: H) -> H:
        method, path = name.split()
        ROUTES[name] = Endpoint(name, handler, query, body, method != "GET" if writes is None else writes)
        if "{" in path:
            pattern = compile_path("/" + path.replace("{path}", "{path:path}"))[0]
            _PATTERNS.setdefault(f"{method} {path.partition('/')[0]}", []).append((pattern, ROUTES[name]))
        return handler

    return register


def resolve(method: str, path: str) -> tuple[Endpoint | None, str]:
    """The route for a path below /v1/, and its parameter."""
    if (exact := ROUTES.get(f"{method} {path}")) is not None:
        return exact, ""
    for pattern, candidate in _PATTERNS.get(f"{method} {path.partition('/')[0]}", ()):
        if match := pattern.match("/" + path):
            return candidate, match[1]
    return None, ""


def check_route_name(name: str | None) -> None:
    """Raise if no route has this name.

    A misspelt route would match nothing, and a test built on it would pass for no reason.
    """
    if name is not None and name != DOWNLOAD and name not in ROUTES:
        near = get_close_matches(name, [*ROUTES, DOWNLOAD], cutoff=0)
        raise ValueError(f"The emulator has no route {name!r}. The nearest are {near}.")


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def validate(shape: type, value: Any, *, strict: bool = True) -> Json:
    try:
        valid: Json = _adapter(shape).validate_python(value, strict=strict)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors()[:5])
        raise InvalidPayload("; ".join(problems)) from None
    return valid
