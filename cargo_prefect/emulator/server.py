"""Serves a world on two loopback ports, one for the API and one for downloads."""

import asyncio
import socket
from concurrent.futures import Future
from threading import Thread

import uvicorn
from starlette.types import Scope

from .app import App
from .state import EmulatorState


def _listen(port: int) -> socket.socket:
    # asyncio turns Nagle's algorithm off only when the protocol is named, and it costs 40 ms a reply.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
    except OSError:
        listener.close()
        raise
    return listener


class Server(uvicorn.Server):
    """uvicorn in a thread, without the tenths of a second that it waits on the way out."""

    def __init__(self, world: EmulatorState, port: int) -> None:
        self._sockets = [_listen(port), _listen(0)]
        api_port, download_port = (each.getsockname()[1] for each in self._sockets)
        self.url = f"http://127.0.0.1:{api_port}"
        world.download_url = f"http://127.0.0.1:{download_port}"
        config = uvicorn.Config(
            App(world, download_port, self._hang_up),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=3600,
        )
        super().__init__(config)
        self._running: Future[None] = Future()
        self._stopping: Future[None] = Future()
        self._thread = Thread(target=self._run, name="cargo-emulator", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._running.result()

    def stop(self) -> None:
        self._stopping.set_result(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            asyncio.run(self.serve(self._sockets))
        except BaseException as error:
            if self._running.done():
                raise
            self._running.set_exception(error)

    async def main_loop(self) -> None:
        self._running.set_result(None)
        await asyncio.wrap_future(self._stopping)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        # A connection that was just accepted needs a few turns of the loop to register itself.
        for _ in range(4):
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)

    def _hang_up(self, scope: Scope) -> None:
        for connection in self.server_state.connections:
            ends = [connection.transport.get_extra_info(end) for end in ("peername", "sockname")]
            if ends == [scope["client"], scope["server"]]:
                connection.transport.close()
