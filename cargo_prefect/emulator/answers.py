"""What an emulated agent is asked, and what it says."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import exp
from statistics import NormalDist
from typing import Any

from .samples import draw, sample

_NORMAL = NormalDist()


@dataclass(frozen=True, slots=True)
class Question:
    """One message or batch record, as the agent's model would see it.

    Attributes:
        prompt: The message's text, or that of one row of a pack.
        schema: The JSON Schema that the answer must fit, if there is one.
        system_prompt: The agent's standing instructions.
        model: The model's slug.
        agent_name: The agent's name.
        knowledge: The content of each of its knowledge files, by name.
        history: The chat's earlier turns, as ("user" or "assistant", text).
        is_heartbeat: Whether Cargo's timer sent it.
        actions: The slugs of the actions that the answer could use.
        resources: The slugs of the resources that it could use.
        capabilities: The slugs of the capabilities that it could use.
        mcp_clients: The names of the MCP servers that the answer could use.
        pack_size: How many rows its message holds. `prompt` and `schema` are those of one row.
    """

    prompt: str
    schema: dict[str, Any] | None = None
    system_prompt: str = ""
    model: str = ""
    agent_name: str = ""
    knowledge: dict[str, bytes] = field(default_factory=dict)
    history: list[tuple[str, str]] = field(default_factory=list)
    is_heartbeat: bool = False
    actions: list[str] = field(default_factory=list)
    resources: list[str] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)
    mcp_clients: list[str] = field(default_factory=list)
    pack_size: int = 1


@dataclass(frozen=True, slots=True)
class Answer:
    """What a responder returns to control more than the text. What is left as None takes the default.

    Attributes:
        text: The answer's text.
        data: A structured answer, which is sent as JSON.
        error: Makes the message fail with this error.
        latency: Seconds that the answer takes.
        credits: What it costs.
        status: The status that the message ends with.
    """

    text: str | None = None
    data: Any = None
    error: str | None = None
    latency: float | None = None
    credits: float | None = None
    status: str | None = None


Responder = Callable[[Question], str | dict[str, Any] | list[Any] | Answer | None]


def default_answer(prompt: str, schema: dict[str, Any] | None = None) -> Any:
    """Text, or a value that is valid for `schema`. The same prompt always gets the same answer.

    Args:
        prompt: The question, which decides the answer.
        schema: A JSON Schema for the answer. Without it, the answer is text.
    """
    number = draw(prompt)
    if schema is None:
        return f"Emulated answer {number:016x}: no model was called."
    return sample(schema, f"{number:x}")


def answer_latency(prompt: str, median: float, sigma: float = 0.0, seed: int = 0) -> float:
    """Seconds that the answer to `prompt` takes: log-normal, and the same for every client.

    Args:
        prompt: The question.
        median: The emulator's `latency`.
        sigma: Its `latency_sigma`.
        seed: Its `seed`.
    """
    if not median or not sigma:
        return median
    quantile = ((draw(f"{seed}:{prompt}") >> 12) + 0.5) / 2**52
    return median * exp(sigma * _NORMAL.inv_cdf(quantile))
