"""Writing through s3fs to a local server with one bucket, in which nothing may be listed or deleted."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from cargo_prefect.api.errors import InputError
from cargo_prefect.records import Output


class Store(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # An upload waits for "100 Continue".

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 403, "<Error><Code>AccessDenied</Code></Error>"
        if not self.path.startswith("/data"):
            status, reply = 404, "<Error><Code>NoSuchBucket</Code></Error>"
        elif self.command in ("POST", "PUT") and "locked" not in self.path:
            status, reply = (
                200,
                "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>",
            )
        if self.command == "PUT":
            self.server.puts.append((self.path, body))
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture
def puts(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.puts = []
        settings = {"key": "fake", "secret": "fake", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.puts
        server.shutdown()


def test_an_output_is_one_put_and_needs_no_right_to_delete(puts):
    Output("s3://data/out.csv", source=[]).write(["a"], [{"a": 1}])
    assert puts == [("/data/out.csv", b"a\r\n1\r\n")]


@pytest.mark.parametrize(
    ("to", "cause"),
    [("s3://dtaa/out.csv", "bucket does not exist"), ("s3://data/locked.csv", "s3:PutObject")],
)
def test_a_place_that_cannot_be_written_is_refused_ahead_and_nothing_is_made(puts, to, cause):
    with pytest.raises(InputError, match=cause):
        Output(to, source=[])
    assert not puts
