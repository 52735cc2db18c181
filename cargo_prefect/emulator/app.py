"""The ASGI application: injects faults, checks a request, runs its route and logs it."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .faults import DOWNLOAD, Fault
from .recording import record
from .routing import Call, Endpoint, InvalidPayload, Result, resolve, validate
from .state import EmulatorState
from .world import Json, Refusal, RequestRecord

_KEPT_RECORDS = 5
_DOCUMENTED_STATUSES = ("chatNotFound", "chatClosed", "runAsUserNotPermitted")
_NOVELTY = {"addedLastWeek": {"enabled": True}}
_UNREADABLE = object()
_TRICKLE_PAUSE = 0.02


@lru_cache(maxsize=1)
def _http_date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


def _json(status: int, body: Json) -> Response:
    return Response(to_json(body), status, media_type="application/json")


def _query(text: str) -> Json:
    query: Json = {}
    for key, value in parse_qsl(text, keep_blank_values=True):
        if key.endswith("[]") and isinstance(query.setdefault(key[:-2], []), list):
            query[key[:-2]].append(value)
        else:
            query[key] = value
    return query


def _with_novelty(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_novelty(item) for item in value]
    return value | _NOVELTY if isinstance(value, dict) and "createdAt" in value else value


def _route_of(scope: Scope, *, download: bool) -> tuple[str, Endpoint | None, str]:
    """The name that logs and faults know a request by, its route if it has one, and the path's parameter."""
    method, path = scope["method"], scope["path"]
    route, parameter = resolve(method, path[4:]) if path.startswith("/v1/") else (None, "")
    return DOWNLOAD if download else route.name if route else f"{method} {path}", route, parameter


async def _read_slowly(request: Request, seconds: float) -> bytes:
    """Reads a request's body at the pace at which all of it takes `seconds`."""
    size, chunks = int(request.headers.get("content-length", 0)), []
    async for chunk in request.stream():
        chunks.append(chunk)
        await asyncio.sleep(seconds * len(chunk) / max(size, len(chunk), 1))
    return b"".join(chunks)


async def _send_slowly(response: Response, seconds: float, send: Send) -> None:
    """Sends the headers at once, and the body in even pieces over `seconds`."""
    body = bytes(response.body)
    piece = max(1, int(len(body) * _TRICKLE_PAUSE / max(seconds, _TRICKLE_PAUSE)))
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    for start in range(0, len(body), piece):
        await asyncio.sleep(seconds * piece / len(body))
        await send({"type": "http.response.body", "body": body[start : start + piece], "more_body": True})
    await send({"type": "http.response.body"})


class HttpExchange:
    """One request, from its arrival to the reply that Cargo would give."""

    def __init__(self, world: EmulatorState, scope: Scope, content: bytes, *, download: bool) -> None:
        self.world, self.content, self.download = world, content, download
        self.headers = {key.decode(): value.decode("latin-1") for key, value in scope["headers"]}
        self.method, self.path = scope["method"], scope["path"]
        self.escaped_slash = b"%2f" in scope["raw_path"].lower()
        self.query_text = scope["query_string"].decode("latin-1")
        name, self.route, self.id = _route_of(scope, download=download)
        self.body: Any = None
        if content and self.route and self.route.body:
            try:
                self.body = from_json(content, allow_inf_nan=False)
            except ValueError:
                self.body = _UNREADABLE
        logged = None if self.body is _UNREADABLE else self.body
        if isinstance(logged, dict) and isinstance(logged.get("records"), list):
            logged = logged | {"records": logged["records"][:_KEPT_RECORDS]}
        self.log = RequestRecord(
            name, self.path, _query(self.query_text), logged, world.now, "authorization" in self.headers
        )

    def error(self, status: int, reason: str | None = None, message: str | None = None) -> Response:
        if (
            reason is None
            and (status in (401, 429) or status >= 500)
            and self.world.quirks.empty_error_bodies
        ):
            return Response(status_code=status)
        if reason is None and message is None:
            message = HTTPStatus(status).phrase if status in tuple(HTTPStatus) else "Error"
        return _json(
            status, {k: v for k, v in (("reason", reason), ("errorMessage", message)) if v is not None}
        )

    def act(self) -> Response:
        """Carries the request out. The caller holds the lock."""
        world = self.world
        try:
            result = self._fetch() if self.download else self._dispatch()
        except Refusal as refusal:
            self.record()
            if refusal.status == 404 and world.quirks.missing_is_bare_400:
                return self.error(400)
            flattened = world.quirks.refusals_are_400 and refusal.reason not in (None, *_DOCUMENTED_STATUSES)
            return self.error(400 if flattened else refusal.status, refusal.reason, refusal.message)
        if result is None or isinstance(result, Response):
            response = result or Response(status_code=204)
            self.record(response.status_code)
            return response
        status, reply = result if isinstance(result, tuple) else (200, result)
        self.record(status, reply)
        if world.quirks.unknown_fields:
            reply = {key: _with_novelty(value) for key, value in reply.items()} | _NOVELTY
        return _json(status, reply)

    def _fetch(self) -> Response:
        if self.path[1:] not in self.world.downloads:
            return Response("<Error>The link has expired.</Error>", 403, media_type="application/xml")
        media_type, render = self.world.downloads[self.path[1:]]
        return Response(render(), media_type=media_type)

    def _dispatch(self) -> Result:
        world, route, quirks = self.world, self.route, self.world.quirks
        if world.token_revoked or self.headers.get("authorization") != f"Bearer {world.token}":
            raise Refusal(401)
        if route is None:
            raise Refusal(404, message=f"No route for {self.method} {self.path}.")
        foreign = self.headers.get("selected-workspace-uuid", world.workspace_uuid) != world.workspace_uuid
        if foreign and not quirks.ignores_workspace_header and "userManagement" not in route.name:
            raise Refusal(403, message="The token does not belong to the selected workspace.")
        if route.writes and quirks.token_read_only:
            raise Refusal(403, message="The token may not write.")
        if self.escaped_slash:
            raise Refusal(400, "invalidPath")
        content_type = self.headers.get("content-type", "").partition(";")[0]
        body = {} if self.body is None and not self.content else self.body
        if route.body is not None:
            if self.content and (body is _UNREADABLE or content_type != "application/json"):
                raise InvalidPayload("body: expected JSON, sent as application/json")
            validate(route.body, body)
        query = validate(route.query, self.log.query, strict=False)
        result = route.handler(world, Call(self.id, query, body, self.content, content_type))
        if route.writes:
            world.writes.append(route.name)
        return result

    def record(self, status: int | None = None, reply: Json | None = None) -> None:
        """Keeps the request for the conformance check, and the reply too if it has a `status`."""
        folder, quirks = os.environ.get("CARGO_EMULATOR_RECORD"), self.world.quirks
        if not folder or self.download:
            return
        exchange = {
            "origin": self.headers.get("x-cargo-origin", ""),
            "route": self.log.route,
            "method": self.method,
            "path": self.path,
            "query": self.log.query,
            "body": self.log.body,
        }
        # These two quirks invent values that no version of the vendor's types has.
        if status is not None and not (quirks.unknown_status or quirks.unknown_parts):
            exchange.update(status=status, reply=reply)
        record(folder, exchange)


class App:
    def __init__(self, world: EmulatorState, download_port: int, hang_up: Callable[[Scope], None]) -> None:
        self._world, self._download_port, self._hang_up = world, download_port, hang_up

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Stopping the emulator cancels the replies that are still being delayed.
        with suppress(ClientDisconnect, asyncio.CancelledError):
            await self._reply(scope, receive, send)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        world = self._world
        request, download = Request(scope, receive), scope["server"][1] == self._download_port
        fault = self._fault_for(scope, download=download)
        if fault and fault.kind == "slow_upload":
            content = await _read_slowly(request, fault.seconds)
        else:
            content = await request.body()
        with world.lock:
            world.tick()
            exchange = HttpExchange(world, scope, content, download=download)
            world.requests.append(exchange.log)
        response = await self._misbehave(exchange, fault) if fault else self._serve(exchange)
        if response is not None:
            exchange.log.status = response.status_code
        if world.settings.round_trip:
            await asyncio.sleep(world.settings.round_trip)
        if response is None:
            self._hang_up(scope)
            await receive()
            return
        # Time that was skipped has passed for the client too, and only this header can tell it so.
        if world.quirks.date_header or world.was_advanced:
            date = _http_date(int(world.clock() + world.quirks.date_header_skew))
            response.raw_headers.append((b"date", date))
        if fault and fault.kind == "trickle":
            await _send_slowly(response, fault.seconds, send)
        else:
            await response(scope, receive, send)

    def _fault_for(self, scope: Scope, *, download: bool) -> Fault | None:
        world = self._world
        if not world.faults:
            return None
        route = _route_of(scope, download=download)[0]
        with world.lock:
            return next((armed.fault for armed in world.faults if armed.fires(route, world.random)), None)

    def _serve(self, exchange: HttpExchange) -> Response:
        world = self._world
        with world.lock:
            world.tick()
            limit = world.settings.rate_limit
            counter = world.sliding_rate_limit if world.settings.sliding_rate_limit else world.rate_limit
            if limit is not None and not exchange.download and not counter.allows(limit):
                return Response(
                    status_code=429, headers={"retry-after": "1"} if world.quirks.retry_after else None
                )
            return exchange.act()

    async def _misbehave(self, exchange: HttpExchange, fault: Fault) -> Response | None:
        world = self._world
        exchange.record()
        if fault.kind in ("trickle", "slow_upload"):
            return self._serve(exchange)
        if fault.kind == "late":
            with world.lock:
                world.schedule(world.now + fault.seconds, exchange.act)
            return exchange.error(504)
        response = self._serve(exchange) if fault.when == "after" else None
        if fault.kind == "slow":
            await asyncio.sleep(fault.seconds)
            return response or self._serve(exchange)
        if fault.kind == "drop":
            return None
        if fault.kind == "garbage":
            return Response(
                "<html><body>Please wait while we connect you</body></html>", media_type="text/html"
            )
        response = exchange.error(fault.status, fault.reason)
        if 300 <= fault.status < 400:
            # On the download host, where a client that follows it shows in the log.
            response.headers["location"] = f"{world.download_url}/moved?signature=emulated"
        if fault.retry_after is not None:
            after = fault.retry_after
            response.headers["retry-after"] = after if isinstance(after, str) else f"{after:g}"
        return response
