"""A local, stateful stand-in for Cargo's HTTP API. Its answers are emulated and cost nothing."""

from .answers import Answer, Question, answer_latency, default_answer
from .control import Emulator, EmulatorProcess
from .faults import Fault
from .packs import PackFaults
from .quirks import Quirks
from .world import Charge, RequestRecord

__all__ = [
    "Answer",
    "Charge",
    "Emulator",
    "EmulatorProcess",
    "Fault",
    "PackFaults",
    "Question",
    "Quirks",
    "RequestRecord",
    "answer_latency",
    "default_answer",
]
