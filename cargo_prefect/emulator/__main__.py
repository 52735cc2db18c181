"""The child of an `EmulatorProcess`: runs its parent's control calls until the pipe closes."""

import pickle
import signal
import sys

from .control import Emulator


def main() -> None:
    # Ctrl-C reaches the whole process group, and the parent decides when the emulator ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    calls, results = sys.stdin.buffer, sys.stdout.buffer
    with Emulator(**pickle.load(calls)) as emulator:
        result: object = (emulator.url, emulator.token, emulator.workspace_uuid)
        while True:
            pickle.dump(result, results)
            results.flush()
            try:
                function, arguments = pickle.load(calls)
            except EOFError:
                return
            try:
                result = emulator._call(function, *arguments)
            except Exception as error:
                result = error


if __name__ == "__main__":
    main()
