"""Every task, for async flows. `cargo_prefect.tasks` has the same names for sync flows."""

from cargo_prefect.chat import replies, wait
from cargo_prefect.tasks import chat
from cargo_prefect.tasks.bridge import async_task

send_message = async_task(chat.send_message)
wait_for_reply = async_task(chat.wait_for_reply)
ask = async_task(chat.ask)
cancel_reply = async_task(wait.cancel_reply)
read_replies = async_task(replies.read_replies)
