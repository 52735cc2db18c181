"""Sending what the core logs to the log of the Prefect run that it is working for."""

import logging

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler

from cargo_prefect.api.request_log import logger


class _RunLogHandler(APILogHandler):
    """Prefect's handler, silent outside a flow run, where that would warn of each record."""

    def emit(self, record: logging.LogRecord) -> None:
        task = TaskRunContext.get()
        if task.task_run.flow_run_id if task else FlowRunContext.get():
            super().emit(record)


_handler = _RunLogHandler()


def log_to_runs() -> None:
    """Show the package's log in the Prefect UI, as well as on the console. A repeat changes nothing."""
    logger.addHandler(_handler)
