"""The proxy that the environment names."""

import base64
import contextlib
import re
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from cargo_prefect.api.errors import InputError

# The login runs to the last @, since passwords are often written without escapes.
_SETTING = re.compile(r"(?:(?P<scheme>[a-zA-Z][a-zA-Z0-9]*)://)?(?:(?P<login>.*)@)?(?P<address>[^@]*)", re.S)


def proxy_options(url: URL) -> dict[str, Any]:
    """The arguments that send aiohttp's request for `url` through its proxy, if it has one.

    As in curl, a proxy that names no scheme is an HTTP proxy.
    """
    if url.host in ("127.0.0.1", "localhost", "::1") or proxy_bypass(url.host or ""):
        return {}
    if not (setting := getproxies().get(url.scheme, "").strip()):
        return {}
    # The parser's own errors quote the setting, and with it the password.
    with contextlib.suppress(ValueError):
        if parts := _SETTING.fullmatch(setting):
            address = URL(f"{parts['scheme'] or 'http'}://{parts['address']}")
            if address.scheme in ("http", "https") and address.host and address.port:
                return {"proxy": address, "proxy_headers": _login(parts["login"])}
    raise InputError(
        f"{url.scheme.upper()}_PROXY does not name an HTTP proxy. "
        "Write it as host:port or user:password@host:port."
    )


def _login(written: str | None) -> dict[str, str]:
    if not written:
        return {}
    user, _, password = written.partition(":")
    token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
    return {"Proxy-Authorization": f"Basic {token}"}
