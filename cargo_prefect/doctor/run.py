"""Running the checks in order, and cleaning up whatever happens."""

import asyncio
from collections.abc import Callable, Sequence

from cargo_prefect.api.client import CargoClient
from cargo_prefect.doctor import access, agents, batches, chats, costs, heartbeats, messages, schemas
from cargo_prefect.doctor.checks import Check, explain
from cargo_prefect.doctor.cleanup import clean_up
from cargo_prefect.doctor.report import CheckResult, Report
from cargo_prefect.doctor.sandbox import DoctorOptions, Sandbox
from cargo_prefect.doctor.verdicts import Broken, NotTried

_NO_TRIAL = (
    (
        "drafts-answer",
        "A chat on a never-deployed agent's draft answers with the message's own settings.",
        "Loud. Gates, and asks whose overrides leave something out, fail.",
    ),
    (
        "inputs-unchanged",
        "A batch's runs show all of their records' inputs unchanged.",
        "If they show none, a `start_batch` whose reply was lost raises. If they show altered values, it is "
        "paid for twice, unnoticed.",
    ),
    (
        "question-unchanged",
        "A listed question has the text that was sent.",
        "Loud. A worker without the journal cannot tell which rows a killed run's packs hold, and stops.",
    ),
    (
        "settle",
        "A request that has not landed `settle` seconds after its reply was lost never will.",
        "Unnoticed, and can cost money. A late batch, or a late message to an existing chat, is billed "
        "beside its repeat.",
    ),
    (
        "refusals-are-free",
        "A request that gets a 4xx status other than 408 or 499 was not acted on.",
        "A bulk run by chat looks into the chat after a refusal. Otherwise, and after a 429, it is "
        "unnoticed: the request is sent again and paid for twice.",
    ),
    (
        "out-of-credits",
        "An empty balance shows as a 402, or as a reason or an error that speaks of too few credits.",
        "Loud. Records fail until the run stops for its failures. After a top-up, those whose message had "
        "been accepted need `retry_failed`.",
    ),
    (
        "shared-chats",
        "Cargo keeps chats, and lists the same ones for every token of a workspace.",
        "Unnoticed, and can cost money. A retried task pays again. So does a run without the job's journal, "
        "for what is in no checkpoint that it can see.",
    ),
)

# In order: the later modules deploy again, which retires the release that the earlier ones ask.
CHECKS = [
    *(
        value
        for module in (access, chats, messages, costs, schemas, batches, agents, heartbeats)
        for value in vars(module).values()
        if isinstance(value, Check)
    ),
    *(Check("assumption", *texts, trial=None) for texts in _NO_TRIAL),
]


async def examine(
    client: CargoClient,
    options: DoctorOptions,
    report: Report,
    *,
    checks: Sequence[Check] = CHECKS,
    on_finding: Callable[[CheckResult], None] = lambda finding: None,
) -> None:
    """Fill `report`, which the caller holds so that an interruption does not lose it."""
    sandbox = Sandbox(client, options)
    causes: dict[str, Check] = {}
    try:
        for check in checks:
            finding = report.findings[check.name] = await _try(check, sandbox, causes)
            on_finding(finding)
    except asyncio.CancelledError:
        report.interrupted = True
        for check in checks:
            report.findings.setdefault(check.name, CheckResult(check, "not tried", "Interrupted."))
        raise
    finally:
        # Said first, so that it stands if the clean-up is itself interrupted.
        unfinished = (
            f"perhaps an agent, chats and a folder named {sandbox.name}. The clean-up was interrupted."
        )
        report.left_behind.append(unfinished)
        cleaning = asyncio.create_task(clean_up(sandbox, cleaned := Report()))
        try:
            await asyncio.shield(cleaning)
        finally:
            await cleaning
            report.notes, report.left_behind = cleaned.notes, cleaned.left_behind


async def _try(check: Check, sandbox: Sandbox, causes: dict[str, Check]) -> CheckResult:
    """Run one check, unless one that it needs gave no usable result.

    `causes` holds, for each check that gave no usable result, the one that is to blame.
    """
    if check.trial is None:
        return CheckResult(check, "not tried", "There is no way to bring this about.")
    if check.spends and not sandbox.options.spend:
        return CheckResult(check, "not tried", "Needs --spend.")
    for cause in (causes[name] for name in check.needs if name in causes):
        # With no throwaway agent, the free checks still have the workspace's own chats.
        if check.spends or cause.name != "agent":
            causes[check.name] = cause
            return CheckResult(check, "not tried", f"Needs {cause.name} to pass.")
    try:
        return CheckResult(check, "seen" if check.kind == "unknown" else "ok", await check.trial(sandbox))
    except NotTried as why:
        return CheckResult(check, "not tried", str(why))
    except Exception as error:  # A reply of any shape must end in a report.
        causes[check.name] = check
        if isinstance(error, Broken):
            return CheckResult(check, "FAILED", str(error))
        return CheckResult(check, "FAILED" if check.kind == "setup" else "ERROR", explain(error))
