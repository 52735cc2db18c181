"""Storing on Cargo the knowledge that it lacks. The live release is not touched."""

import asyncio
from dataclasses import replace

from cargo_prefect.agents.events import Notice, OnEvent, emit
from cargo_prefect.agents.knowledge import KnowledgeState, read_stored
from cargo_prefect.agents.origins import write_origins
from cargo_prefect.agents.sources import LocalFile
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.concurrency import map_concurrently
from cargo_prefect.api.content import File, agent_folder
from cargo_prefect.api.errors import UnavailableError, first_few
from cargo_prefect.api.polling import Polling, index_pause

INDEX_TIMEOUT = 300.0

# Other types may never be indexed, so waiting for them could only end in a timeout.
_SEARCHABLE = (".md", ".txt", ".pdf", ".doc", ".docx", ".pptx", ".html", ".json")


async def store_knowledge(
    client: CargoClient, agent_uuid: str, state: KnowledgeState, timeout: float, on_event: OnEvent | None
) -> KnowledgeState:
    """Send what Cargo lacks, wait until what is newly attached can be searched, and return the new state."""
    stored, repairs = dict(state.stored), {file.stored_name for file in state.to_repair()}
    fresh = [
        f for f in state.sources.local if f.stored_name in repairs or state.item(f) not in state.attached
    ]

    def needs_sending(file: LocalFile) -> bool:
        copy = stored.get(file.stored_name)
        # An upload that failed while indexing leaves the bytes, and no index.
        return copy is None or file.stored_name in repairs or _was_rejected(copy)

    async def upload(file: LocalFile) -> None:
        content = await asyncio.to_thread(file.content)
        stored[file.stored_name] = await client.upload_file(
            agent_folder(agent_uuid) + file.stored_name, content
        )

    uploads = list(filter(needs_sending, fresh))
    # The first alone, since it creates the folder that the others would race to create.
    await map_concurrently(upload, uploads[:1])
    await map_concurrently(upload, uploads[1:])
    pending: list[str] = []
    async for _ in Polling(timeout, index_pause):
        if pending:  # The first look needs no request, as the uploads have just returned the files.
            stored |= await read_stored(client, agent_uuid)
        if not (pending := [file.name for file in fresh if _is_indexing(stored[file.stored_name])]):
            break
    else:
        raise UnavailableError(
            f"Cargo has not indexed {first_few(pending)} after {timeout:g} s, so nothing was attached. "
            "The files are stored; run again to go on waiting."
        )
    if rejected := [file.name for file in fresh if _was_rejected(stored[file.stored_name])]:
        text = f"Cargo would not index {first_few(rejected)}. The agent can read them, but not search them."
        await emit(on_event, Notice(text=text))
    return replace(state, stored=stored)


async def record_origins(
    client: CargoClient, agent_uuid: str, state: KnowledgeState, on_event: OnEvent | None
) -> None:
    """Note on Cargo where the added files came from. The caller holds the agent's lock."""
    if state.origins is None or not state.sources.local:
        return
    if state.in_doubt:
        text = (
            f"Replacing {first_few(state.in_doubt)}, taken for an older version because of its name. "
            "If it is another file, attach it again as {'path': …, 'name': …}, with a name of its own."
        )
        await emit(on_event, Notice(text=text))
    kept = (name for name, file in state.stored.items() if ("file", file.uuid) in state.attached)
    added = [file for file in state.sources.local if state.item(file) not in state.attached]
    await write_origins(client, agent_folder(agent_uuid), state.origins, added, kept)


def _is_indexing(file: File) -> bool:
    return file.name.lower().endswith(_SEARCHABLE) and not file.is_searchable and bool(file.open_ai_file_id)


def _was_rejected(file: File) -> bool:
    return file.name.lower().endswith(_SEARCHABLE) and not file.is_searchable and not file.open_ai_file_id
