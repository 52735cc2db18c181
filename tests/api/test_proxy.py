"""Reaching Cargo through the proxy that the environment names."""

import asyncio
import base64
import contextlib
import logging
import os
import ssl
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cargo_prefect.api import connections, errors
from cargo_prefect.api.client import CargoClient

pytestmark = pytest.mark.anyio

HOST = "cargo.invalid"
"""A name that never resolves, so that only the proxy can reach it."""


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """A file with a key and a certificate for HOST, which the client trusts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={HOST}")
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "host.pem").write_bytes(private + signed.public_bytes(pem))
    monkeypatch.setattr(connections, "ssl_context", lambda: ssl.create_default_context(cafile=path))
    return path


class Proxy:
    """Takes a CONNECT with the right login, and serves the emulator through it over TLS."""

    def __init__(self, emulator, certificate):
        self.login, self.address, self.tunnels = "ann:hunter2", "", []
        self._port = int(emulator.url.rpartition(":")[2])
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate)

    async def serve(self, reader, writer):
        with contextlib.closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            if b"Basic " + base64.b64encode(self.login.encode()) + b"\r\n" not in head:
                writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
                return
            self.tunnels.append(head.decode())
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await writer.start_tls(self._tls)
            replies, requests = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._copy(reader, requests), self._copy(replies, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)


@pytest.fixture
async def proxy(cargo_emulator, certificate, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    proxy = Proxy(cargo_emulator, certificate)
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server:
        proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield proxy


@pytest.fixture
async def client(cargo_emulator, proxy):
    async with CargoClient(cargo_emulator.token, f"https://{HOST}", patience=0) as client:
        yield client


@pytest.mark.parametrize(
    ("written", "login"),
    [
        ("ann:hunter2", "ann:hunter2"),
        ("http://ann:hunter2", "ann:hunter2"),
        ("ann:hun%40ter2", "ann:hun@ter2"),
        ("ann:h@n/t#r?://2", "ann:h@n/t#r?://2"),
    ],
)
async def test_a_proxy_with_a_login_is_used(client, cargo_emulator, proxy, monkeypatch, written, login):
    cargo_emulator.add_agent("Scorer")
    proxy.login = login
    monkeypatch.setenv("https_proxy", f"{written}@{proxy.address}")

    assert [agent.name for agent in await client.list_agents()] == ["Scorer"]
    (tunnel,) = proxy.tunnels
    assert tunnel.startswith(f"CONNECT {HOST}:443 ")
    assert cargo_emulator.token not in tunnel


@pytest.mark.parametrize(
    ("setting", "error", "words"),
    [
        ("bob:hunter2@{address}", errors.UnavailableError, "proxy answered 407"),
        ("socks5://ann:hunter2@{address}", errors.InputError, "HTTPS_PROXY"),
        ("ann:hunter2@{address}x", errors.InputError, "HTTPS_PROXY"),
        ("ann:hunter2@", errors.InputError, "HTTPS_PROXY"),
        ("http://ann:hunter2", errors.InputError, "HTTPS_PROXY"),
    ],
)
async def test_a_proxy_that_cannot_be_used_sends_nothing_and_hides_its_password(
    client, proxy, monkeypatch, caplog, setting, error, words
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("https_proxy", setting.format(address=proxy.address))
    with pytest.raises(error, match=words) as caught:
        await client.post_message("chat", "Hello")

    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert caught.value.__context__ is None or "hunter2" not in repr(caught.value.__context__)
