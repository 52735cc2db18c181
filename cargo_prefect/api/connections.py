"""One event loop's HTTP connections: a request and its whole reply, under a deadline."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL
lazy import httpx

from cargo_prefect.api.proxy import proxy_options

SLOWEST_RATE = 25_000
"""Bytes a second. A transfer that keeps up this speed never runs out of time."""

_CHUNK = 256 * 1024
_CONNECT_TIMEOUT = 15.0
# Shorter than servers' usual 5 s: a send on a connection that has just been closed has an unknown outcome.
_KEEP_ALIVE = 4.0

Guard = Callable[[], None]
"""Called at the last moment before a request is complete. It raises if the request must not go out."""


class Request(NamedTuple):
    method: str
    url: URL
    headers: Mapping[str, str]
    content: bytes | None = None


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_redirect(self) -> bool:
        return 300 <= self.status < 400


@cache
def ssl_context() -> ssl.SSLContext:
    """The certificates that Prefect's own client trusts."""
    return httpx.create_ssl_context()


class Connections:
    """Keeps connections open between requests. It never follows a redirect, and keeps no cookies."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._options: dict[tuple[str, str], dict[str, Any]] = {}

    async def aclose(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    async def exchange(self, request: Request, seconds: float, guard: Guard | None = None) -> Response:
        """Send `request` and read all of its reply, or raise `TimeoutError`.

        The request has `seconds`, and one more for each `SLOWEST_RATE` bytes that it sends or receives. It
        never has more than `seconds` left, so a transfer that stalls is ended as soon however fast it began.
        """
        method, url, headers, content = request
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(seconds) as timeout:

            def extend(size: int) -> None:
                # An upload is written by another task, which can outlive the timeout.
                with contextlib.suppress(RuntimeError):
                    later = (timeout.when() or 0) + size / SLOWEST_RATE
                    timeout.reschedule(min(later, loop.time() + seconds))

            options = self._options_for(url)
            if options and url.scheme == "http":  # With no tunnel, the proxy reads the request itself.
                headers = {**headers, **options["proxy_headers"]}
            body = _Body(content, guard, extend) if content else None
            async with self._open().request(
                method, url, headers=headers, data=body, allow_redirects=False, **options
            ) as response:
                chunks = []
                while chunk := await response.content.readany():
                    chunks.append(chunk)
                    if not response.content.is_eof():
                        extend(len(chunk))
                return Response(response.status, response.headers, b"".join(chunks))

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT, sock_connect=_CONNECT_TIMEOUT),
                skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
            )
        return self._session

    def _options_for(self, url: URL) -> dict[str, Any]:
        if (options := self._options.get(origin := (url.scheme, url.raw_authority))) is None:
            options = proxy_options(url)
            if url.scheme == "https" or (options and options["proxy"].scheme == "https"):
                options["ssl"] = ssl_context()
            self._options[origin] = options
        return options


class _Body(aiohttp.Payload):
    """A request's content, which reports its progress and asks the guard before its end is written."""

    _autoclose = True

    def __init__(self, content: bytes, guard: Guard | None, on_chunk: Callable[[int], None]) -> None:
        super().__init__(content)
        self._size, self._guard, self._on_chunk = len(content), guard, on_chunk

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for start in range(0, len(self._value), _CHUNK):
            if start + _CHUNK < len(self._value):
                self._on_chunk(_CHUNK)
            elif self._guard:
                self._guard()
            await writer.write(self._value[start : start + _CHUNK])
