"""Running one contender in a process of its own, and measuring it from outside."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from cargo_prefect.emulator import Emulator, EmulatorProcess, Quirks

ROUND_TRIP = 0.05
SIGMA = 0.5
AGENT = "Scorer"
# An installed package is compiled, so the last must not make each start compile it again.
_IGNORED = ("PREFECT_", "CARGO_", "PYTHONDONTWRITEBYTECODE")

Contender = Callable[..., contextlib.AbstractContextManager[Callable[[], Any]]]


@dataclass
class Measure:
    seconds: float
    cpu: float
    """The contender's and the Prefect server's."""
    peak_mb: float
    requests: int
    refused: int
    writes: int
    emulator_busy: float
    """The share of one core that the emulator used."""
    credits: float
    value: Any


@dataclass
class Pass:
    """One pass over a case, with one version of this package."""

    code: Path = Path(__file__).parents[1]
    ours: list[tuple[str, Measure]] = field(default_factory=list)
    with_baselines: bool = True


PASS = Pass()


def cpu_of(pid: int) -> float:
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


class _EmulatorHere(Emulator):
    """For a case with a responder, which cannot go to another process. Its share of the CPU is not known."""

    pid = os.getpid()


@dataclass
class Bench:
    cargo: EmulatorProcess | _EmulatorHere
    folder: Path
    prefect_pid: int | None

    def measure(self, contender: Contender, *arguments: Any, **options: Any) -> Measure:
        """Time what `contender` yields. Whatever it does before that is start-up, and is left out."""
        if contender.__module__.endswith("baselines"):
            # Where only versions are compared, a placeholder lets the case go on.
            return self._measure(contender, arguments, options) if PASS.with_baselines else PASS.ours[-1][1]
        measure = self._measure(contender, arguments, options)
        PASS.ours.append(
            (" ".join(map(str, (contender.__name__, *arguments, *options.values())))[:70], measure)
        )
        return measure

    def _measure(self, contender: Contender, arguments: Any, options: Any) -> Measure:
        spawn = multiprocessing.get_context("spawn")
        pipe, child_pipe = spawn.Pipe()
        work = (child_pipe, self.folder, PASS.code, contender, arguments, options)
        child = spawn.Process(target=_contend, args=work)
        child.start()
        child_pipe.close()
        try:
            pipe.recv()
            self.cargo.clear_requests()
            spent = self.cargo.spent()
            before = self._server_cpu(), cpu_of(self.cargo.pid), cpu_of(child.pid)
            pipe.send("go")
            seconds, value = pipe.recv()
            emulator = cpu_of(self.cargo.pid) - before[1]
            cpu = self._server_cpu() - before[0] + cpu_of(child.pid) - before[2]
            pipe.send("done")
            peak_mb = pipe.recv()
        except BaseException:
            child.kill()
            raise
        finally:
            child.join()
        statuses = [request.status for request in self.cargo.requests()]
        writes, credits = len(self.cargo.writes()), self.cargo.spent() - spent
        return Measure(
            seconds,
            cpu,
            peak_mb,
            len(statuses),
            statuses.count(429),
            writes,
            emulator / seconds,
            credits,
            value,
        )

    def _server_cpu(self) -> float:
        """Read once the server is idle, since it stores task runs after their flow has ended."""
        if self.prefect_pid is None:
            return 0.0
        used = cpu_of(self.prefect_pid)
        for _ in range(600):
            time.sleep(0.5)
            if -used + (used := cpu_of(self.prefect_pid)) < 0.06:
                break
        return used


def _contend(pipe: Any, folder: Path, code: Path, contender: Contender, arguments: Any, options: Any) -> None:
    os.chdir(folder)
    os.environ["PYTHONPATH"] = str(code)
    sys.path.insert(0, str(code))
    for name in [name for name in sys.modules if name.startswith("cargo_prefect")]:
        del sys.modules[name]
    with contender(*arguments, **options) as work:
        pipe.send("ready")
        pipe.recv()
        started = time.perf_counter()
        value = work()
        pipe.send((time.perf_counter() - started, value))
        pipe.recv()
    pipe.send(_peak_mb())


def _peak_mb() -> float:
    if sys.platform == "linux":  # There, ru_maxrss starts from the parent's.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextlib.contextmanager
def bench(*, prefect: bool = False, agent: dict[str, Any] | None = None, **options: Any) -> Iterator[Bench]:
    """A new emulator with one agent, an empty folder and journal, and a real Prefect server if asked."""
    with (
        tempfile.TemporaryDirectory() as folder,
        (_EmulatorHere if "responder" in options else EmulatorProcess)(
            round_trip=ROUND_TRIP, latency_sigma=SIGMA, credits=1e9, **{"quirks": Quirks()} | options
        ) as cargo,
        contextlib.ExitStack() as stack,
    ):
        for name in [name for name in os.environ if name.startswith(_IGNORED)]:
            del os.environ[name]
        os.environ.update(
            cargo.env(),
            BENCH_AGENT_UUID=cargo.add_agent(AGENT, **agent or {})["uuid"],
            PREFECT_HOME=folder,
            PREFECT_LOGGING_LEVEL="WARNING",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            DO_NOT_TRACK="1",
        )
        yield Bench(cargo, Path(folder), stack.enter_context(_prefect_server()) if prefect else None)


@contextlib.contextmanager
def _prefect_server() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["PREFECT_API_URL"] = url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(240):
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(0.5)
            yield server.pid
        finally:
            server.terminate()


def warm_up_prefect() -> None:
    """The first flow and task of a process import much of Prefect, which is start-up."""
    from prefect import flow, task

    step = task(lambda: None, name="warm-up")
    flow(lambda: step(), name="warm-up")()
