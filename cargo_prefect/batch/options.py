"""Everything that can be asked of a bulk run, and the hooks through which it is watched."""

import math
import os
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any, Literal, Protocol, get_args

from pydantic import BaseModel

from cargo_prefect.api.agents import AgentRef
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.api.once import SETTLE
from cargo_prefect.chat.handle import digest
from cargo_prefect.chat.schema import SchemaOf
from cargo_prefect.chat.wait import DEFAULT_TIMEOUT
from cargo_prefect.records import Links, Records, Table

Via = Literal["chat", "server"]
OnChange = Literal["stop", "reuse", "ask_again"]

CLOCK_MARGIN = 5.0
"""Seconds by which Cargo's timestamps may differ from our reading of its clock."""

DEFAULT_CONCURRENCY: dict[Via, int] = {"chat": 32, "server": 20_000}
LARGEST_PACK = 500


class SecretLike(Protocol):
    def get(self) -> Any: ...


class EarlierResult(Protocol):
    """A `BatchResult`, as the records of a chain's next step."""

    def stored_rows(self) -> Any: ...


JournalLocation = str | os.PathLike[str] | SecretLike | None


@dataclass(frozen=True)
class Packing:
    """Several rows in each message, once an audit has shown that the agent answers them as it does alone.

    Args:
        size: The most rows in one message.
        min_agreement: The share of rows whose packed and single answers must agree, at 95% confidence.
            0 skips the audit.
        agrees: Says whether a row's packed and single answers agree. Each is an instance of the output
            model, or a JSON value. Without it, their enum and boolean fields must be equal.
    """

    size: int
    _: KW_ONLY
    min_agreement: float = 0.9
    agrees: Callable[[Any, Any], bool] | None = None

    def __post_init__(self) -> None:
        check_number("pack", self.size, 1, LARGEST_PACK, whole=True)
        check_number("min_agreement", self.min_agreement, 0, 0.999)
        if not (self.agrees is None or callable(self.agrees)):
            raise InputError("`agrees` must be a function of a packed answer and a single one.")


@dataclass(frozen=True)
class Budget:
    """One lifetime cap for every job, run and worker of a workspace that names it.

    Args:
        name: What has been spent is kept on Cargo under this name.
        credits: The cap. Raising it lets stopped jobs go on.
    """

    name: str
    _: KW_ONLY
    credits: float

    def __post_init__(self) -> None:
        check_name("A budget's `name`", self.name)
        check_number("credits", self.credits, 0)


@dataclass(repr=False)
class BatchRequest[AnswerT: BaseModel = Any]:
    """Run an agent over many records, paying for each prompt once within `job`.

    Args:
        agent: The agent's name or uuid, or an `Agent`. It must be deployed.
        records: The rows: a file's path or URL, a list of dicts, a pandas or Polars frame, a `Table`, a
            `Query`, or the `BatchResult` of an earlier step.
        prompt: A template that names columns, such as `"Score {Company}"`, or a function from a row to
            text.
        job: The name under which answers are remembered. Within a job, each prompt is paid for once, and a
            new name pays for every row again.
        output_schema: A Pydantic model or a JSON Schema that each answer must fit. By default the agent's
            own.
        to: Where to write each row with its answer: a file, whose extension picks the format, or a
            `Table`.
        where: A function that takes a row and says whether to ask it. The others are `skipped`, at no
            cost.
        corrections: Records that have the prompt's fields and the answer's columns, such as rows copied
            from the output and edited. A row with the same prompt takes the corrected fields in place of
            the agent's.
        details: Whether to add each answer's sources, tokens and evaluator's score as columns.
        via: `"chat"` opens a chat for each record. `"server"` uses Cargo's batches, which take far fewer
            requests and cost 0.01 credit more for each record.
        pack: Puts up to this many rows in one message, once an audit has shown that the answers stay the
            same. It needs a schema. A `Packing` also sets the audit's test.
        concurrency: The most records in flight at once. By default 32 by chat, and 20,000 by server.
        record_timeout: Seconds after which a record is cancelled on Cargo. By server, the time in which a
            batch must finish one more record.
        settle: Seconds to look for a record on Cargo after a lost reply, before it is sent again.
        max_credits: The most that this flow run may spend on this job, its retries included. At a cap the
            run raises `BatchError`, and a later run goes on from there.
        max_job_credits: The most that the job may ever spend, over all its runs and workers.
        budget: A cap that several jobs share, such as `Budget("2027-01", credits=70)`.
        on_agent_change: What to do with the job's answers once the agent has changed: `"stop"` before
            spending, `"reuse"` them, or `"ask_again"` and pay. A choice holds for later runs, except an
            `"ask_again"` in an estimate or a run that `limit` cuts short.
        on_prompt_change: The same choice, for when `prompt` or `output_schema` has changed.
        max_age: Asks a row again once its answer is this old, in seconds or as a `timedelta`. By default
            answers never expire.
        retry_failed: Whether to ask again the rows that are `error`, `invalid` or `cancelled`.
        resend_unknown: Whether to ask again the rows that are `unknown`, which may pay for them twice.
        max_failure_rate: The share of the rows that this flow run asks that may fail. Past it, the output
            is written and `BatchError` is raised.
        limit: Uses only this many rows, from the top.
        dry_run: Whether to send nothing, and only count and show the new prompts, in `result.new` and
            `result.prompts`.
        encoding: The encoding of a text file that is not UTF-8, such as `"cp1252"`.
        quoted: Whether double quotes enclose the cells of a CSV or TSV file, or are plain text. Set it if
            an error asks you to.
        sheet: The name of the workbook's sheet to read. It is needed if several have the prompt's fields.
        links: Whether a sheet's cell that holds a link gives its `"text"` or its `"address"`.
        column_prefix: What the names of the result's columns start with. Each step of a chain needs its
            own.
        journal: Where this worker keeps its copy of the job: a SQLite file, a `postgresql://` URL, or a
            Secret block that holds one. By default `CARGO_PREFECT_JOURNAL`, or a file in Prefect's home.
        concurrency_limit: The name of a Prefect global concurrency limit. The task holds one of its slots for
            each record that it may have in flight.
    """

    agent: AgentRef
    records: Records | EarlierResult
    _: KW_ONLY
    prompt: str | Callable[[Mapping[str, Any]], str]
    job: str
    output_schema: SchemaOf[AnswerT] | None = None
    to: str | os.PathLike[str] | Table | None = None
    where: Callable[[Mapping[str, Any]], Any] | None = None
    corrections: Records | None = None
    details: bool = False
    via: Via = "chat"
    pack: int | Packing | None = None
    concurrency: int | None = None
    record_timeout: float = DEFAULT_TIMEOUT
    settle: float = SETTLE
    max_credits: float | None = None
    max_job_credits: float | None = None
    budget: Budget | None = None
    on_agent_change: OnChange = "stop"
    on_prompt_change: OnChange = "stop"
    max_age: timedelta | float | None = None
    retry_failed: bool = False
    resend_unknown: bool = False
    max_failure_rate: float = 0.0
    limit: int | None = None
    dry_run: bool = False
    encoding: str | None = None
    quoted: bool | None = None
    sheet: str | None = None
    links: Links | None = None
    column_prefix: str = "cargo_"
    journal: JournalLocation = None
    concurrency_limit: str | None = None

    def __post_init__(self) -> None:
        check_job_name(self.job)
        for name, kind in (("via", Via), ("on_agent_change", OnChange), ("on_prompt_change", OnChange)):
            if (value := getattr(self, name)) not in (choices := get_args(kind)):
                raise InputError(f"`{name}` cannot be {value!r}.{near_matches(str(value), choices)}")
        for name in ("retry_failed", "resend_unknown", "dry_run", "details"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"`{name}` must be True or False.")
        if not isinstance(self.column_prefix, str):
            raise InputError("`column_prefix` must be text.")
        if not (self.where is None or callable(self.where)):
            raise InputError("`where` must be a function of a row. To filter in SQL, pass a Query.")
        if not (self.budget is None or isinstance(self.budget, Budget)):
            raise InputError(
                '`budget` must be like Budget("name", credits=70). For one run, use max_credits.'
            )
        check_number("concurrency", self.concurrency, 1, whole=True, optional=True)
        if not isinstance(self.pack, Packing):
            check_number("pack", self.pack, 1, LARGEST_PACK, whole=True, optional=True)
        check_number("limit", self.limit, 0, whole=True, optional=True)
        check_number("max_credits", self.max_credits, 0, optional=True)
        check_number("max_job_credits", self.max_job_credits, 0, optional=True)
        check_number("max_age", self.max_age_seconds, 0, optional=True)
        check_number("record_timeout", self.record_timeout, 0.001)
        check_number("settle", self.settle, 0)
        check_number("max_failure_rate", self.max_failure_rate, 0, 1)

    @property
    def max_age_seconds(self) -> float | None:
        return self.max_age.total_seconds() if isinstance(self.max_age, timedelta) else self.max_age

    @property
    def packing(self) -> Packing | None:
        """None if each row goes alone."""
        packing = Packing(self.pack) if isinstance(self.pack, int) else self.pack
        return packing if packing and packing.size > 1 else None

    @property
    def is_capped(self) -> bool:
        return (self.max_credits, self.max_job_credits, self.budget) != (None, None, None)

    def concurrency_on(self, route: Via) -> int:
        """Prompts that must go by chat in a server run do not inherit that route's large window."""
        default = DEFAULT_CONCURRENCY[route]
        return self.concurrency or default if route == self.via else min(self.concurrency or default, default)


def scope_digest(scope: str) -> str:
    """A `Hooks.scope` as the journal and a lease's name hold it."""
    return digest(scope)[:12]


def check_job_name(job: str) -> None:
    check_name("`job`", job)


def check_name(what: str, name: str) -> None:
    if not isinstance(name, str) or not name.strip() or len(name) > 200 or not name.isprintable():
        raise InputError(f"{what} must be a name of 1 to 200 printable characters.")


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False, optional: bool = False
) -> None:
    if value is None and optional:
        return
    numeric = isinstance(value, int if whole else (int, float)) and not isinstance(value, bool)
    if not (numeric and low <= value <= high and math.isfinite(value)):
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"`{name}` must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.")


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    failed: int
    credits: float


@dataclass(frozen=True)
class Paid:
    """What one run has paid."""

    credits: float
    unpriced: int
    """Messages that `credits` leaves out: Cargo gave no cost for them, or they were left on Cargo."""


async def _never(interrupted: bool) -> bool:
    return False


@dataclass
class Hooks:
    """How the caller follows and steers a run."""

    scope: str = field(default_factory=lambda: str(uuid.uuid4()))
    """Runs with one scope, such as a flow run's retries, share `max_credits` and their failures."""
    progress: Callable[[Progress], None] = lambda progress: None
    notice: Callable[[str], None] = lambda text: None
    is_cancelled: Callable[[bool], Awaitable[bool]] = _never
    """Its argument says that the run has just been interrupted, so a remembered answer will not do."""
    paid: Callable[[Mapping[str, Paid]], None] = lambda spending: None
    """Told, however the call ends, what each of the scope's runs has paid on the job."""
    estimated_at: float | None = None
    """When an estimate for this call began, by `time.monotonic`. What that has retried is not retried."""
    refreshes_own: bool = False
    """Whether `max_age` applies to this scope's own answers, as when a flow runs one job in a loop."""
    keeps_invalid: bool = False
    """Whether `retry_failed` leaves the answers that break the schema, as a test of the agent must."""

    @property
    def lasting_scope(self) -> str | None:
        """The scope whose answers do not expire, so that an estimate or a retry is not paid for again."""
        return None if self.refreshes_own else scope_digest(self.scope)
