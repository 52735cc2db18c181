"""Knowledge on Cargo: what is stored already, what must be, and the resources that attach it.

A file is stored in the agent's own folder under a name that holds its content's hash, and is never
deleted. So the live release is untouched until the next deploy, and a rollback finds its old files.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cargo_prefect.agents.diff import Change
from cargo_prefect.agents.file_index import PENDING, FileIndex, pick
from cargo_prefect.agents.origins import FILE_NAME, Origins, read_origins
from cargo_prefect.agents.sources import LocalFile, Origin, name_of, read_sources
from cargo_prefect.agents.spec import KNOWLEDGE_SLUG, OUTPUT_SLUG, Knowledge
from cargo_prefect.api.base import JSON
from cargo_prefect.api.client import CargoClient
from cargo_prefect.api.content import ROOT, File, agent_folder
from cargo_prefect.api.errors import InputError, first_few

Item = tuple[str, str]
"""The kind, `file` or `folder`, and the uuid."""


@dataclass(frozen=True)
class KnowledgeSources:
    """The knowledge that is wanted, read from disk and looked up on Cargo."""

    local: Sequence[LocalFile]
    whole_folders: Sequence[tuple[str, Origin]]
    referenced: frozenset[Item]
    """What was named on Cargo, and needs no upload."""


@dataclass(frozen=True)
class KnowledgeState:
    """The wanted knowledge beside what one agent has stored and attached."""

    sources: KnowledgeSources
    stored: Mapping[str, File]
    """The files in the agent's own folder, by stored name."""
    attached: frozenset[Item]
    kept: frozenset[Item] = frozenset()
    """What stays attached although no source names it."""
    origins: Origins | None = None
    """Read only when adding to the knowledge."""
    in_doubt: Sequence[str] = ()
    """The files that are replaced on the strength of their names alone."""

    def item(self, file: LocalFile) -> Item:
        """A local file's stored copy, or a stand-in until it has one."""
        copy = self.stored.get(file.stored_name)
        return "file", copy.uuid if copy else PENDING + file.stored_name

    def items(self) -> frozenset[Item]:
        """All that is to be attached."""
        return self.kept | self.sources.referenced | {self.item(file) for file in self.sources.local}

    def resource(self) -> JSON | None:
        """The resource that attaches it. Equal knowledge gives an equal one, in whatever order."""
        return _resource(KNOWLEDGE_SLUG, "Knowledge", sorted(self.items())) if self.items() else None

    def to_repair(self) -> list[LocalFile]:
        """Files whose stored copy someone has overwritten."""
        stored = [(file, self.stored.get(file.stored_name)) for file in self.sources.local]
        return [file for file, copy in stored if copy and not file.has_size(copy.size)]


async def read_knowledge(
    client: CargoClient, index: FileIndex, sources: list[Knowledge], base_dir: Path | None = None
) -> KnowledgeSources:
    """Read the local sources, and find those that are on Cargo."""
    local, whole_folders = await asyncio.to_thread(read_sources, sources, base_dir)
    referenced = [item for source in sources for item in await _on_cargo(client, index, source)]
    return KnowledgeSources(local, whole_folders, frozenset(referenced))


async def compare_knowledge(
    client: CargoClient,
    sources: KnowledgeSources,
    agent_uuid: str | None,
    resources: list[JSON],
    *,
    adding: bool,
    uploaded: Mapping[str, File] | None = None,
    listed: Mapping[str, File] | None = None,
) -> KnowledgeState:
    """Set `sources` in place of the knowledge in `resources`, or beside it if `adding`.

    `uploaded` are files that the caller has just stored, which Cargo may not list yet. `listed` is what
    `read_stored` gave, if the caller has already called it.
    """
    attached = frozenset(item for r in resources if r.get("slug") == KNOWLEDGE_SLUG for item in items_of(r))
    stored = dict(uploaded or {})
    if agent_uuid and (sources.local or attached):
        stored |= await read_stored(client, agent_uuid) if listed is None else listed
    state = KnowledgeState(sources, stored, attached, kept=attached if adding else frozenset())
    if not (agent_uuid and adding):
        return state
    origins = await read_origins(client, agent_folder(agent_uuid)) if FILE_NAME in stored else Origins()
    return _without_older_versions(state, origins)


async def knowledge_changes(index: FileIndex, state: KnowledgeState) -> list[Change]:
    """What is attached and detached, by name."""
    own = {file.uuid: name for name, file in state.stored.items()}
    old = {own.get(item[1]) or await _label(index, *item) for item in state.attached - state.items()}
    new = {own.get(item[1]) or await _label(index, *item) for item in state.items() - state.attached}
    changed = {name_of(name) for name in old} & {name_of(name) for name in new}
    changed |= {file.name for file in state.to_repair()}
    return [
        *(Change(field="knowledge", new=n) for n in sorted(set(map(name_of, new)) - changed)),
        *(Change(field=f"knowledge.{n}", old="stored text", new="new text") for n in sorted(changed)),
        *(Change(field="knowledge", old=n) for n in sorted(set(map(name_of, old)) - changed)),
    ]


async def unsearchable_notes(index: FileIndex, sources: KnowledgeSources) -> list[str]:
    """A warning about the files that were named on Cargo and cannot be searched."""
    if not sources.referenced:
        return []
    folders = [await index.folder_path(uuid) for kind, uuid in sources.referenced if kind == "folder"]
    names = []
    for uuid, file in (await index.files()).items():
        if not file.is_searchable:
            path = await index.file_path(uuid)
            if ("file", uuid) in sources.referenced or any(path[: len(each)] == each for each in folders):
                names.append("/".join(path))
    text = f"Cargo has not indexed {first_few(sorted(names))}. The agent can read them, but not search them."
    return [text] if names else []


async def read_stored(client: CargoClient, agent_uuid: str) -> dict[str, File]:
    """The files in an agent's own folder, by stored name."""
    prefix = agent_folder(agent_uuid)
    return {(file.path or file.name).removeprefix(prefix): file for file in await client.find_files(prefix)}


def _without_older_versions(state: KnowledgeState, origins: Origins) -> KnowledgeState:
    """Stop keeping the attached files that a local file or folder of the same name stands for."""
    sources, kept, in_doubt = state.sources, set(state.kept), []
    by_name: dict[str, list[Origin]] = {}
    for local in sources.local:
        by_name.setdefault(local.name, []).append(local.origin)
    wanted = {local.stored_name for local in sources.local}
    for name, file in state.stored.items():
        folders = [origin for start, origin in sources.whole_folders if name.startswith(start)]
        replacing = by_name.get(name_of(name), []) + folders
        if replacing and name not in wanted and ("file", file.uuid) in kept:
            kept.remove(("file", file.uuid))
            if origins.is_in_doubt(name, replacing):
                in_doubt.append(name_of(name))
    return replace(state, kept=frozenset(kept), origins=origins, in_doubt=in_doubt)


async def _on_cargo(client: CargoClient, index: FileIndex, source: Knowledge) -> list[Item]:
    if source.cargo_file:
        return [("file", await index.find_file(source.cargo_file))]
    if source.cargo_folder:
        return [("folder", await index.find_folder(source.cargo_folder, "file"))]
    if not source.cargo_library:
        return []
    names = {library.uuid: library.name for library in await client.list_libraries()}
    library = pick("library", source.cargo_library, names)
    # What this package stores lands in the default library, old versions and other agents' included.
    uuids = [uuid for uuid, file in (await index.files()).items() if file.library_uuid == library]
    items = [("file", uuid) for uuid in uuids if (await index.file_path(uuid))[0] != ROOT]
    if not items:
        raise InputError(f"The library {names[library]!r} has no files.")
    return items


async def _label(index: FileIndex, kind: str, uuid: str) -> str:
    if uuid.startswith(PENDING):
        return uuid.removeprefix(PENDING)
    path = await (index.file_path(uuid) if kind == "file" else index.folder_path(uuid))
    return f"Cargo's {kind} {'/'.join(path) or uuid}"


def _resource(slug: str, name: str, items: list[Item]) -> JSON:
    listed = [{"kind": kind, f"{kind}Uuid": uuid} for kind, uuid in items]
    return {"kind": "file", "slug": slug, "name": name, "description": None, "prompt": None, "items": listed}


def output_resource(folder_uuid: str) -> JSON:
    return _resource(OUTPUT_SLUG, "Output folder", [("folder", folder_uuid)]) | {"isReadOnly": False}


def items_of(resource: JSON) -> list[Item]:
    """A resource's files and folders."""
    return [(item["kind"], item.get(f"{item['kind']}Uuid", "")) for item in resource.get("items") or ()]


def with_resource(resources: list[JSON], slug: str, resource: JSON | None) -> list[JSON]:
    """`resources` with one of our two replaced. Ours go last, so that their order has no history."""
    kept = [each for each in resources if each.get("slug") != slug] + ([resource] if resource else [])
    return sorted(kept, key=lambda each: {KNOWLEDGE_SLUG: 1, OUTPUT_SLUG: 2}.get(each.get("slug", ""), 0))


async def check_overlap(index: FileIndex, resources: list[JSON]) -> None:
    """Refuse a writable folder that meets the agent's knowledge, which it could then overwrite."""
    writable = [r for r in resources if r.get("isReadOnly") is False]
    folders = [uuid for r in writable for kind, uuid in items_of(r) if kind == "folder"]
    if not folders:
        return
    known: list[tuple[str, ...]] = [(ROOT,)]
    for kind, uuid in (item for r in resources if r not in writable for item in items_of(r)):
        known.append(await (index.file_path(uuid) if kind == "file" else index.folder_path(uuid)))
    for output in [await index.folder_path(uuid) for uuid in folders]:
        for path in known:
            if path and output and path[: len(output)] == output[: len(path)]:
                raise InputError(
                    f"The writable folder {'/'.join(output)!r} overlaps the knowledge in {'/'.join(path)!r}, "
                    "which the agent could then overwrite. Give it a folder of its own."
                )
