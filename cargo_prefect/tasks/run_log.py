"""A Prefect run's log: adding what the core logs, and leaving out noise about our tasks and errors."""

import logging
from collections import deque

from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import CancelledRun
from prefect.logging.handlers import APILogHandler

from cargo_prefect.api.errors import CargoError
from cargo_prefect.api.request_log import logger

_ENGINES = ("task_engine", "flow_engine", "engine")


class _RunLogHandler(APILogHandler):
    """Prefect's handler, silent outside a flow run, where that would warn of each record."""

    def emit(self, record: logging.LogRecord) -> None:
        task = TaskRunContext.get()
        if task.task_run.flow_run_id if task else FlowRunContext.get():
            super().emit(record)


_handler = _RunLogHandler()
_runs_outside_flows: deque[str] = deque(maxlen=1000)


def log_to_runs() -> None:
    """Show the package's log in the Prefect UI, as well as on the console. A repeat changes nothing."""
    logger.addHandler(_handler)
    if (task := TaskRunContext.get()) and not task.task_run.flow_run_id:
        _runs_outside_flows.append(str(task.task_run.id))


def _leave_out_our_traceback(record: logging.LogRecord) -> bool:
    """Drop the traceback that Prefect logs for one of our errors or a cancellation, at each level.

    The error says what to do. The traceback stays at the level DEBUG, for an error that has a cause, and in
    what users log themselves.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_ours = (
        isinstance(error, CargoError | CancelledRun) and not error.__cause__ and record.module in _ENGINES
    )
    if not is_ours or logging.getLogger(record.name).isEnabledFor(logging.DEBUG):
        return True
    record.exc_info = None
    # One record is kept for a flow. A task logs the error again with its final state.
    return record.name == "prefect.flow_runs" and error in (record.args or ())


def _keep_from_api_outside_flows(record: logging.LogRecord) -> bool:
    """Keep a record of one of our tasks on the console if it has no flow run, or Prefect would warn."""
    if getattr(record, "task_run_id", None) in _runs_outside_flows:
        record.send_to_api = False
    return True


logging.getLogger("prefect.task_runs").addFilter(_keep_from_api_outside_flows)
for _name in ("prefect.task_runs", "prefect.flow_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_leave_out_our_traceback)
