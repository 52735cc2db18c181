"""Stands in for `python`: has a fork server run its arguments, and ends as that process does.

Usage: launcher.py SOCKET ARGUMENT...
"""

import marshal
import os
import signal
import socket
import sys

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def open_descriptors():
    listed = map(int, os.listdir("/dev/fd"))  # With that of the listing itself, which is closed by now.
    return [number for number in listed if os.path.exists(f"/dev/fd/{number}")]


def main(address, *arguments):
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    descriptors, leads_group = open_descriptors(), os.getpgrp() == os.getpid()
    pid_link = os.environ.pop("LAUNCHER_PID_LINK", None)
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        server.connect(address)
        socket.send_fds(server, [b"."], descriptors)
        marshal.dump((list(arguments), dict(os.environ), os.getcwd(), descriptors), stream)
        stream.flush()
        pid = int(stream.readline())
        if pid_link:
            os.symlink(str(pid), pid_link)
        send = os.killpg if leads_group else os.kill
        for number in FORWARDED:
            signal.signal(number, lambda number, _: send(pid, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
        status = int(stream.readline() or 1)
    if status < 0:
        if -status in FORWARDED:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
