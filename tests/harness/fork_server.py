"""Imports some modules once, and forks a Python process that has them for each launcher that connects.

Usage: fork_server.py LISTENER KIND LAUNCHER

It imports nothing until the first launcher connects, and ends with its children when its input is closed.
"""

import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import types
import warnings
from pathlib import Path

_COMMAND = ["cargo_prefect.cli.run", "cargo_prefect.batch.runner", "cargo_prefect.agents"]
_PREFECT = ["prefect.main", "prefect.flow_engine", "prefect.task_engine", "cargo_prefect.tasks"]
_LIBRARIES = ["pytest", "pandas", "openpyxl", "psycopg", "sqlalchemy.ext.asyncio"]
MODULES = {
    "command": [*_COMMAND, "sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql", "psycopg"],
    "flow": _PREFECT,
    "worker": [*_COMMAND, *_PREFECT, "cargo_prefect.emulator", *_LIBRARIES],
}
GC_THRESHOLD = 20_000


def preload(modules):
    """Import the modules, with warnings as errors, and spare the garbage collector from looking at them."""
    gc.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in modules:
            importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    gc.enable()


def serve(listener):
    """Fork for each launcher, and tell it the child's id and then its status. Returns only in a child."""
    launchers, abandoned = {}, set()
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        watched = [launcher for pid, launcher in launchers.items() if pid not in abandoned]
        ready = select.select([sys.stdin, listener, woken, *watched], [], [])[0]
        for pid, launcher in launchers.items():
            if launcher in ready or sys.stdin in ready:
                abandoned.add(pid)
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        if sys.stdin in ready:
            os._exit(0)
        if woken in ready:
            woken.recv(4096)
            while launchers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                abandoned.discard(ended[0])
                with launchers.pop(ended[0]) as launcher:
                    tell(launcher, os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            launcher = listener.accept()[0]
            received = socket.recv_fds(launcher, 1, 200)[1]
            try:
                with launcher.makefile("rb") as stream:
                    request = marshal.load(stream)
            except EOFError, OSError:  # The launcher was killed.
                launcher.close()
            else:
                if not (pid := os.fork()):
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for each in (listener, woken, waker, launcher, *launchers.values()):
                        each.close()
                    return received, *request
                os.setpgid(pid, pid)
                launchers[pid] = launcher
                tell(launcher, pid)
            for descriptor in received:
                os.close(descriptor)


def tell(launcher, number):
    with contextlib.suppress(OSError):
        launcher.sendall(b"%d\n" % number)


def take_descriptors(received, numbers):
    """Give the launcher's open files the numbers that they have there."""
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)


def run(arguments, library_path):
    """Do as `python` does with these arguments."""
    while arguments[0] in ("-u", "-B"):
        arguments.pop(0)
    first, *rest = arguments
    folder = {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first)))
    extra = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    sys.path[:] = [folder, *extra, *library_path]
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(module))
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first.startswith("-"):
        os.execv(sys.orig_argv[0], [sys.orig_argv[0], *arguments])
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


def main(descriptor, kind, launcher):
    listener = socket.socket(fileno=int(descriptor))
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        return
    library_path = sys.path[1:]
    sys.path[0] = str(Path(__file__).parents[2])
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    preload(MODULES[kind])

    received, arguments, environment, folder, numbers = serve(listener)
    take_descriptors(received, numbers)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if kind == "flow":
        sys.executable = launcher  # For the processes that Prefect starts.
    if "prefect" in sys.modules:
        sys.modules["prefect.context"].refresh_global_settings_context()
    run(arguments, library_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
