"""What a run's outcomes add up to, and whether so many are failing that it should stop."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from cargo_prefect.batch.attempt import Outcome
from cargo_prefect.batch.budget import FailureRate, Spend
from cargo_prefect.batch.journal.worker import Settlement
from cargo_prefect.batch.keys import is_trial, row_key
from cargo_prefect.batch.routes.base import RouteContext
from cargo_prefect.batch.scheduler import Stop
from cargo_prefect.markup import plain

_SCHEMA_TRIALS = 3
_CAUSES_KEPT = 100


@dataclass
class Totals:
    """What one call has done, over all of its runs."""

    sent: int = 0
    """Rows that Cargo took and bills."""
    paid_for: int = 0
    """Those of them that have an outcome, apart from the audit's trials and asks that were unused."""
    unused: int = 0
    """Those whose pack gave them no answer, so that they are asked again."""
    tried: set[bytes] = field(default_factory=set)
    """The rows that it has paid for only as trials."""
    failed: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    """Why they failed."""
    spend: Spend = field(default_factory=Spend)
    """On its own attempts, and on those that it took over within its journal."""
    own_spend: Spend = field(default_factory=Spend)
    by_run: defaultdict[str, Spend] = field(default_factory=lambda: defaultdict(Spend))
    """`own_spend`, by the run that sent."""
    left_open: int = 0
    """Its messages that are still on Cargo, so that their cost is not known."""
    earlier_sent: int = 0
    """Prompts that other calls of its scope have paid for, such as an estimate or an earlier attempt."""
    earlier_credits: float = 0.0
    """What those cost, apart from any that this call collected, which are in `spend`."""
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=1000))
    stop: Stop | None = None
    journal_failed: bool = False
    """The stop is because the journal cannot be used, so there is no point in trying it again."""

    def commonest_cause(self) -> str:
        """A sentence that names why most of the failed rows failed. Empty if none did."""
        return "".join(f" The commonest cause: {cause}" for cause, _ in self.causes.most_common(1))


class Tally:
    """Adds the outcomes that one run stores to its call's totals."""

    def __init__(
        self, context: RouteContext, totals: Totals, window: int, notice: Callable[[str], None]
    ) -> None:
        self._context, self._policy, self._totals, self._notice = context, context.policy, totals, notice
        self._fresh, self._retried = FailureRate(window), FailureRate(window)
        # A strict provider would refuse every record, so they go singly until one is answered.
        self.schema_is_untried = bool(context.schema and context.schema.open_fields)
        self._schema_failures = 0

    @property
    def failing(self) -> Stop | None:
        """The reason to stop, if nearly all recent records failed.

        Failures tend to come back first, so this only holds new work until the rest has come back too.
        """
        if self._fresh.is_past(self._context.request.max_failure_rate):
            cause = self._totals.commonest_cause()
            return Stop("failures", f"{self._fresh} records failed, so no more were sent.{cause}")
        return None

    def add(self, settlement: Settlement) -> Stop | None:
        """Count a settled attempt. Returns a reason to stop at once, if it gives one."""
        attempt, outcomes, _ = settlement
        totals, spend = self._totals, Spend()
        spend.book_rows(() if attempt.adopted or attempt.is_booked else outcomes)
        totals.spend.add(spend)
        if attempt.sender is not self._context.identity:
            return None
        totals.own_spend.add(spend)
        totals.by_run[attempt.sender.id].add(spend)
        totals.latencies.append(time.monotonic() - attempt.left_at)
        stop, policy, last_pack = None, self._policy, None
        for key, outcome in zip(attempt.keys, outcomes, strict=True):
            if outcome.pack and self._is_provisional(key, outcome):
                continue
            totals.tried.discard(key)
            cause = self._cause_of_failure(outcome)
            failed = cause is not None
            is_retry = policy.is_retry(attempt.earlier.get(key))
            if cause and outcome.status != "not_sent":
                totals.failed += 1
                if cause in totals.causes or len(totals.causes) < _CAUSES_KEPT:
                    totals.causes[cause] += 1
            totals.paid_for += outcome.is_billed
            if not outcome.pack or outcome.pack != last_pack:  # A pack counts once.
                (self._retried if is_retry else self._fresh).add(failed)
            last_pack = outcome.pack
            if self.schema_is_untried:
                stop = stop or self._judge_schema(outcome, is_retry)
        if policy.retry_failed and self._retried.is_past(self._context.request.max_failure_rate):
            policy.retry_failed = False
            self._notice(f"{self._retried} retries failed again, so the other failures are left as they are.")
        return stop

    def _cause_of_failure(self, outcome: Outcome) -> str | None:
        if outcome.status == "answered":
            return self._policy.judge(outcome.text or "")[1]
        return f"{plain(outcome.error or outcome.status).rstrip('.')}."

    def _is_provisional(self, key: bytes, outcome: Outcome) -> bool:
        """Count a packed row whose outcome is not its last word. Returns whether it is one."""
        if is_trial(key) and outcome.is_billed:
            self._totals.tried.add(row_key(key))
            self.schema_is_untried &= outcome.status != "answered"
            return True
        self._totals.unused += outcome.status == "unused"
        return outcome.status == "unused"

    def _judge_schema(self, outcome: Outcome, is_retry: bool) -> Stop | None:
        """Stop at a failure that speaks of the schema, or at a few that give other reasons."""
        if outcome.status == "answered":
            self.schema_is_untried = False
        elif outcome.status in ("error", "refused") and (schema := self._context.schema):
            self._schema_failures += not is_retry
            if "schema" in str(outcome.error).lower() or self._schema_failures >= _SCHEMA_TRIALS:
                return Stop("failures", schema.explain("No record has been answered, so no more were sent."))
        return None
