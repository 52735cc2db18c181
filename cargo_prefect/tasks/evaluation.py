"""The evaluation task: `evaluation/`, with its hooks tied to the Prefect run."""

from dataclasses import KW_ONLY, dataclass, replace

from cargo_prefect.agents import candidates as variants
from cargo_prefect.agents.candidates import AgentOrSpec, Changes
from cargo_prefect.api.client import CargoClient
from cargo_prefect.evaluation.options import Evaluation
from cargo_prefect.evaluation.report import EvaluationReport
from cargo_prefect.tasks.agents import read_secret_block
from cargo_prefect.tasks.batch import with_fields_of, within_run


@dataclass(repr=False)
class _Subject:
    """
    Args:
        agent: A deployed agent, or its name or uuid. Or a spec or its path, which need not be applied yet.
    """

    agent: AgentOrSpec


@dataclass(repr=False)
class _Request(Evaluation, _Subject):
    """
    Args:
        candidates: By name, how each differs from the agent: in a spec's `model`, `connector_uuid`,
            `temperature`, `max_steps`, `with_reasoning`, `system_prompt`, `system_prompt_file`,
            `output_schema`, `knowledge`, `resources` or `capabilities`, or in its `prompt` or `pack`.
            `{}` is the agent as it is, and by default that is the only candidate.
        concurrency_limit: The name of a Prefect global concurrency limit on the messages in flight.
    """

    _: KW_ONLY
    candidates: Changes | None = None
    concurrency_limit: str | None = None


async def _evaluate_agent(client: CargoClient, request: _Request) -> EvaluationReport:
    """Measure how often an agent and variants of it are right on labelled rows, and what each costs.

    Nothing goes live, and no candidate can write. Within `job`, each pays for a row once.

    ```python
    report = evaluate_agent(
        cargo, "Classifier", "labelled.csv", prompt="{text}", job="eval", expected={"label": "category"},
        candidates={"luna": {}, "sol": {"model": "gpt-6-sol"}, "packed": {"pack": 25}},
    )
    print(report.best, report.candidates["sol"].accuracy)
    ```

    Raises:
        EvaluationError: A cap or a fault left some candidate unfinished. It has the `report` of the others.
    """
    batch = request.as_batch(
        agent=getattr(request.agent, "name", request.agent), concurrency_limit=request.concurrency_limit
    )
    async with within_run(client, batch) as (hooks, shown):
        report = await variants.evaluate_agent(
            client,
            request.agent,
            replace(request, concurrency=batch.concurrency),
            request.candidates,
            replace(hooks, progress=shown.progress),
            read_secret_block,
        )
    shown.evaluated(report)
    return report


evaluate_agent = with_fields_of(_Request, _evaluate_agent)
