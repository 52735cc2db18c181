"""Requests to Cargo: authentication, throttling, retries, and the translation of failures."""

import asyncio
import contextlib
import hashlib
import json
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from cargo_prefect.api import errors
from cargo_prefect.api.connections import Connections, Guard, Request, Response
from cargo_prefect.api.environment import DEFAULT_BASE_URL
from cargo_prefect.api.request_log import RequestLog
from cargo_prefect.api.retry import LongPauseError, RateLimitedError, retrying
from cargo_prefect.api.secrets import MASK, secrets_in
from cargo_prefect.api.throttle import MAX_REQUESTS, MOST_REQUESTS, shared_throttle
from cargo_prefect.version import __version__

REQUEST_TIMEOUT = 360.0
"""Seconds for a whole request. Only a large one that keeps moving gets more: see `Connections.exchange`."""

_FIRST_CONTACT_PATIENCE = 8.0  # A mistyped address should not take minutes to report.
_READ_TIMEOUT = 60.0  # Reads are repeated, so a stalled one is not worth the whole allowance.
# Only Cargo's own words: a tool's error can speak of another service's credits.
_OUT_OF_CREDITS = re.compile(r"notEnoughCredits|userCreditsLimitReached|^(?i:not enough credits)")
_URL_SYNTAX = "!#$%&'()*+,/:;=?@[]"
_NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


def means_out_of_credits(text: str | None) -> bool:
    """Whether a refusal's reason, or a failed message's error, says that spending must stop."""
    return bool(text and _OUT_OF_CREDITS.search(text))


class Transport:
    """One event loop's connections to Cargo. Use it in `async with`.

    Args:
        api_token: A token from the workspace's settings.
        base_url: Cargo's address, or an emulator's.
        workspace_uuid: If given, nothing is written unless the token belongs to this workspace.
        patience: Seconds for which a request that may be repeated is retried.
    """

    def __init__(
        self,
        api_token: str,
        base_url: str = DEFAULT_BASE_URL,
        workspace_uuid: str | None = None,
        *,
        patience: float = 180.0,
    ) -> None:
        token = api_token.strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise errors.InputError(
                "The Cargo API token is empty, or holds spaces or other stray characters."
            )
        if not (re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", base_url) and _url(base_url)):
            raise errors.InputError(f"The base URL must look like {DEFAULT_BASE_URL}.")
        self.base_url = base_url.rstrip("/").removesuffix("/v1")
        self._root = str(URL(f"{self.base_url}/v1/"))
        self.workspace_uuid = workspace_uuid
        self.patience = patience
        self._token = token
        self._headers = {
            "authorization": f"Bearer {token}",
            "accept-encoding": "gzip",
            "user-agent": f"cargo-prefect/{__version__}",
            "x-cargo-origin": "cargo-prefect",
            "x-cargo-origin-version": __version__,
            **({"selected-workspace-uuid": workspace_uuid} if workspace_uuid else {}),
        }
        self._throttle = shared_throttle(self.base_url, hashlib.sha256(token.encode()).hexdigest())
        self._max_requests = MAX_REQUESTS
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._turn = asyncio.Lock()
        self._connections = Connections()
        self._log = RequestLog()
        self._last_reply: tuple[str, float] | None = None
        self._workspace_checked = workspace_uuid is None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_url!r})"

    def __reduce__(self) -> str:
        raise TypeError("A Cargo client cannot be pickled; pass the credentials block instead.")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._connections.aclose()

    def fingerprint(self) -> str:
        """A digest of its address and credentials."""
        return hashlib.sha256(f"{self.base_url} {self._token} {self.workspace_uuid}".encode()).hexdigest()

    def twin(self) -> Self:
        """A new client with the same credentials, for another event loop."""
        return type(self)(self._token, self.base_url, self.workspace_uuid, patience=self.patience)

    def allow_requests(self, count: int) -> None:
        """Raise this client's limit on requests at once.

        Args:
            count: How many may be open at once. It never lowers the limit, or raises it past 256.
        """
        while self._max_requests < min(count, MOST_REQUESTS):
            self._max_requests += 1
            self._slots.release()

    def now(self) -> float:
        """The time on Cargo's clock, up to a second slow, for comparing with its `createdAt` values."""
        if self._last_reply and (date := _timestamp(self._last_reply[0])) is not None:
            return date + time.monotonic() - self._last_reply[1]
        return time.time()

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        content: bytes | None = None,
        safe: bool | None = None,
        expect: str | None = None,
        raw: bool = False,
        signature: bytes = b"",
        guard: Guard | None = None,
    ) -> Any:
        """Call `/v1/<path>` and return the JSON reply.

        Args:
            method: The HTTP method.
            path: The route, without `/v1/`.
            query: The query's parameters. None values are left out.
            body: A value to send as JSON. None values in it are sent.
            content: Bytes to send in place of `body`.
            safe: Whether doing it twice is harmless, which is assumed of everything but POST. Other
                requests raise `OutcomeUnknownError` rather than being repeated.
            expect: A key that the reply must have, or else it is treated as garbled.
            raw: Whether to return the reply's bytes.
            signature: Bytes that the reply must start with, or else it is treated as garbled.
            guard: Called on each try, at the last moment. It raises if the request must not go out.
        """
        if method != "GET" and not self._workspace_checked:
            await self._read_workspace()
        headers = self._headers
        if body is not None:
            content = _encode(body)
            headers = {**headers, "content-type": "application/json"}
        elif content is not None:
            headers = {**headers, "content-type": "application/octet-stream"}
        url = URL(f"{self._root}{quote(path, _URL_SYNTAX)}{_query_string(query)}", encoded=True)
        request = Request(method, url, headers, content)
        what = f"{method} {path}"
        repeatable = method != "POST" if safe is None else safe
        failed_status: int | None = None

        def warn(error: BaseException, retrying: bool = True) -> None:
            # The error for a status holds Cargo's own text, which may quote a record.
            cause = f"Cargo answered {what} with {failed_status}." if failed_status else str(error)
            self._log.failed(cause, retrying=retrying)

        async def attempt() -> Any:
            nonlocal failed_status
            failed_status = None
            response = await self._throttled(request, what, guard)
            if response.is_redirect:
                raise self._redirected(response, what, repeatable)
            if not response.is_success:
                failed_status = response.status
                raise self._failure(response, what, body)
            if not response.content.startswith(signature):
                raise errors.OutcomeUnknownError(
                    f"Cargo's reply to {what} is not the file that was expected."
                )
            return response.content if raw else _decode(response, what, expect)

        try:
            return await retrying(attempt, safe=repeatable, patience=self._patience, on_retry=warn)
        except errors.OutcomeUnknownError as error:
            warn(error, retrying=False)
            raise

    async def download(self, url: str) -> bytes:
        """Fetch a signed URL once. It is on another host, so it gets none of our headers.

        Args:
            url: The address that Cargo gave.
        """
        if not (url.startswith(("https://", "http://")) and _url(url)):
            raise errors.ProtocolError("Cargo gave a download address that is not an HTTP URL.")
        signed = URL(quote(url, _URL_SYNTAX), encoded=True)  # Respelling it would break its signature.
        response = await self._exchange(Request("GET", signed, {}), "a download")
        if not response.is_success:
            raise errors.UnavailableError(f"Cargo's download host answered {response.status}.")
        return response.content

    async def _read_workspace(self) -> dict[str, Any]:
        path = "workspaceManagement/workspaces/current"
        workspace: dict[str, Any] = (await self.request("GET", path, expect="workspace"))["workspace"]
        if self.workspace_uuid and workspace.get("uuid") != self.workspace_uuid.lower():
            raise errors.InputError(
                f"The token belongs to workspace {workspace.get('uuid')} ({workspace.get('name')!r}), "
                f"not to {self.workspace_uuid}. Correct workspace_uuid, or use that workspace's token."
            )
        self._workspace_checked = True
        return workspace

    def _patience(self) -> float:
        return self.patience if self._last_reply else min(self.patience, _FIRST_CONTACT_PATIENCE)

    async def _throttled(self, request: Request, what: str, guard: Guard | None) -> Response:
        async with self._slots:
            async with self._turn:
                while wait := self._throttle.admit(self._max_requests):
                    if wait > max(self.patience, 60):
                        raise LongPauseError(f"Cargo asks for a pause of {wait:.0f} s; try again later.")
                    await asyncio.sleep(wait)
            started, status, retry_after = time.monotonic(), None, None
            try:
                if guard:
                    guard()
                response = await self._exchange(request, what, guard)
                status = response.status
                if not response.is_redirect:  # It may be from a server that is not Cargo's.
                    self._last_reply = response.headers.get("date", ""), time.monotonic()
                if status == 429:
                    retry_after = self._retry_after(response.headers.get("retry-after", ""))
                return response
            finally:
                self._throttle.release(started, status, retry_after)

    async def _exchange(self, request: Request, what: str, guard: Guard | None = None) -> Response:
        seconds = _READ_TIMEOUT if request.method == "GET" else REQUEST_TIMEOUT
        started = time.monotonic()
        try:
            response = await self._connections.exchange(request, seconds, guard)
        except (aiohttp.ClientError, OSError) as error:
            kind, unsent = type(error).__name__, isinstance(error, _NEVER_CONNECTED)
            if isinstance(error, aiohttp.ClientHttpProxyError):
                kind, unsent = f"the proxy answered {error.status}", True
            elif type(error) is TimeoutError:
                kind, unsent = f"too slow for the timeout of {seconds:g} s", False
        else:
            self._log.finished(what, response.status, started)
            return response
        self._log.finished(what, kind, started)
        # Raised unchained, because aiohttp's errors can hold the request's headers and a signed URL.
        if unsent:
            raise errors.UnavailableError(f"Could not connect to {request.url.host} ({kind}).")
        raise errors.OutcomeUnknownError(f"No reply came to {what} ({kind}).")

    def _retry_after(self, header: str) -> float | None:
        with contextlib.suppress(ValueError):
            return min(float(header), 3600.0)
        return None if (date := _timestamp(header)) is None else min(date - self.now(), 3600.0)

    def _redirected(self, response: Response, what: str, repeatable: bool) -> errors.CargoError:
        """The error for a redirect, which is never followed, and does not say whether Cargo acted."""
        # The rest of the address can hold a login or a signature.
        target = re.match(r"(https?://)(?:[^/?#]*@)?([^/?#]+)", response.headers.get("location", ""))
        said = f"Cargo answered {what} with {response.status}, a redirect"
        said += f" to {target[1]}{target[2]}." if target else "."
        if self._last_reply is None:
            said += f" Check the base URL, which is {self.base_url}; Cargo's own is {DEFAULT_BASE_URL}."
            if repeatable:
                return errors.APIError(said, status=response.status)
        return errors.OutcomeUnknownError(said)

    def _failure(self, response: Response, what: str, body: Any) -> errors.CargoError:
        status, reason, detail = response.status, None, ""
        with contextlib.suppress(ValueError, AttributeError):
            reply = json.loads(response.content)
            reason = str(reply["reason"]) if reply.get("reason") else None
            detail = ": ".join(str(part) for part in (reason, reply.get("errorMessage")) if part)
        # A refusal may quote what we sent.
        for secret in (self._token, *secrets_in(body)):
            if len(secret) > 3:
                detail = detail.replace(secret, MASK)
        said = f"Cargo answered {what} with {status}" + (f" ({detail[:500]})." if detail else ".")
        if means_out_of_credits(reason) or status == 402:
            return errors.OutOfCreditsError(
                f"{said} Add credits, then run again.", status=status, reason=reason
            )
        if status == 429:
            return RateLimitedError(said)
        if status >= 500 or status in (408, 499):
            return errors.OutcomeUnknownError(said)
        if status == 401:
            return errors.AuthenticationError(f"{said} Check the API token.", status=status, reason=reason)
        if status == 403:
            advice = "Check the token's permissions" + (
                " and workspace_uuid." if self.workspace_uuid else "."
            )
            return errors.PermissionDeniedError(f"{said} {advice}", status=status, reason=reason)
        missing = reason.endswith("NotFound") if reason else status == 404
        return (errors.NotFoundError if missing else errors.APIError)(said, status=status, reason=reason)


def _url(text: str) -> URL | None:
    try:
        return url if (url := URL(text)).host and url.port else None
    except ValueError:
        return None


@lru_cache(maxsize=8)
def _timestamp(http_date: str) -> float | None:
    try:
        return parsedate_to_datetime(http_date).timestamp()
    except ValueError:
        return None


def _encode(body: Any) -> bytes:
    try:
        text = json.dumps(body, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise errors.InputError(f"The request cannot be sent as JSON: {error}.") from None
    if MASK in text and MASK in secrets_in(body):
        raise errors.InputError(
            f"The request holds {MASK} in place of a secret, and would overwrite it. Give the true value."
        )
    return text.encode()


def _decode(response: Response, what: str, expect: str | None) -> Any:
    try:
        reply = json.loads(response.content) if response.content else None
    except ValueError:
        if expect is None and response.content.strip() in (b"OK", b"Created", b"Accepted"):
            return None  # Express's body for a bare status.
    else:
        if expect is None or (isinstance(reply, dict) and expect in reply):
            return reply
    raise errors.OutcomeUnknownError(f"Cargo's reply to {what} is not the JSON that was expected.")


def _query_string(query: Mapping[str, Any] | None) -> str:
    pairs: list[tuple[str, Any]] = []
    for key, value in (query or {}).items():
        if isinstance(value, (list, tuple)):
            pairs += [(f"{key}[]", item) for item in value]
        elif isinstance(value, bool):
            pairs.append((key, str(value).lower()))
        elif isinstance(value, datetime):
            pairs.append((key, _iso(value)))
        elif value is not None:
            pairs.append((key, value))
    return f"?{urlencode(pairs)}" if pairs else ""


def _iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
