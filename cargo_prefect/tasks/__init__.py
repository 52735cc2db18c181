"""Every task, for sync flows. `cargo_prefect.tasks.aio` has the same names for async flows."""

from cargo_prefect.tasks import aio
from cargo_prefect.tasks.bridge import sync_task

send_message = sync_task(aio.send_message)
wait_for_reply = sync_task(aio.wait_for_reply)
ask = sync_task(aio.ask)
cancel_reply = sync_task(aio.cancel_reply)
read_replies = sync_task(aio.read_replies)
