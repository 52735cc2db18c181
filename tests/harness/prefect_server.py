"""The Prefect server that all tests share.

Usage: prefect_server.py LISTENER FOLDER CACHE

It starts when the first client connects, and ends when its input is closed.
"""

import asyncio
import contextlib
import gc
import os
import select
import shutil
import socket
import sqlite3
import sys
import threading
from pathlib import Path

UNUSED_SERVICES = ["CLEANUP_RECONCILER", "FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS", "SCHEDULER", "TRIGGERS"]
SETTINGS = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "20",
    # Prefect rounds this down, and 0 is a busy loop.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in UNUSED_SERVICES},
}


def end_with_input():
    sys.stdin.read()
    os._exit(0)


def use_one_connection(folder):
    """Choose a database file at which requests take turns, rather than starve each other on its lock."""
    import aiosqlite

    async def execute(connection, function, *args, **kwargs):
        return function(*args, **kwargs)

    # Prefect keeps a single connection to any database with ":memory:" in its name.
    path = Path(folder, "not:memory:.db")
    os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{path}"
    # No statement then waits for a lock, so none needs the costly trip to another thread.
    aiosqlite.Connection._execute = execute
    return path


async def create_database(path, cache):
    """Run Prefect's migrations, which take seconds, unless the cache has their result."""
    import prefect
    from prefect.server.database import provide_database_interface

    migrated = cache / f"{prefect.__version__}.db"
    if migrated.exists():
        shutil.copy(migrated, path)
        return
    await provide_database_interface().create_db()
    partial = cache / f"{os.getpid()}.partial"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM INTO ?", [str(partial)])
    partial.replace(migrated)


async def serve(listener, database, cache):
    import uvicorn
    from prefect.server.api.server import create_app

    # The server registers the blocks that it has seen, so that tests do not race to do it.
    import cargo_prefect.blocks  # noqa: F401

    await create_database(database, cache)
    config = uvicorn.Config(create_app(), log_level="error", access_log=False, timeout_keep_alive=3600)
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    await uvicorn.Server(config).serve([listener])


def main(descriptor, folder, cache):
    # asyncio turns Nagle's algorithm off only when the protocol is named.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, int(descriptor))
    threading.Thread(target=end_with_input, daemon=True).start()
    select.select([listener], [], [])

    gc.disable()
    sys.path[0] = str(Path(__file__).parents[2])
    os.environ.update(SETTINGS, PREFECT_HOME=folder)
    asyncio.run(serve(listener, use_one_connection(folder), Path(cache)))


if __name__ == "__main__":
    main(*sys.argv[1:])
