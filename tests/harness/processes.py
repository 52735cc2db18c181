"""Real Python processes that start at once, because they are forked from one that has done the imports."""

import contextlib
import os
import subprocess
import time
import uuid
from pathlib import Path

RUN_FOLDER = "CARGO_PREFECT_TEST_FOLDER"


def run_folder():
    """The folder that the processes of this test run share."""
    return Path(os.environ[RUN_FOLDER])


def python(kind):
    """A program to run in place of `python`, for a kind in `fork_server.MODULES`.

    Processes of one kind share their hash seed, and find modules already imported. Use `sys.executable`
    where a test is about either.
    """
    return str(run_folder() / f"python-{kind}")


class Process(subprocess.Popen):
    """A command that begins with `python(kind)`. Signals go straight to the forked process."""

    def __init__(self, args, *, env=None, **options):
        self._pid_link = run_folder() / f"pid-{uuid.uuid4().hex}"
        env = {**(os.environ if env is None else env), "LAUNCHER_PID_LINK": str(self._pid_link)}
        super().__init__(args, env=env, **options)

    def send_signal(self, sig):
        while self.poll() is None:
            if self._pid_link.is_symlink():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(os.readlink(self._pid_link)), sig)
                return
            time.sleep(0.01)
