"""Folders. Each holds one kind of thing, such as agents or files."""

from cargo_prefect.api.agents import KEEP, Keep, changes
from cargo_prefect.api.base import Model, Resource, payload, segment
from cargo_prefect.api.errors import APIError
from cargo_prefect.api.once import SETTLE, create_once

_FOLDERS = "workspaceManagement/folders"


class Folder(Model):
    uuid: str
    name: str
    kind: str
    parent_uuid: str | None = None
    emoji_slug: str | None = None
    is_read_only: bool = False


class Folders(Resource):
    async def list_folders(self, kind: str | None = None) -> list[Folder]:
        """The workspace's folders, or those of one kind, such as `agent`, `file` or `mcpServer`."""
        folders = await self._many(Folder, "folders", "GET", f"{_FOLDERS}/list")
        return [folder for folder in folders if kind in (None, folder.kind)]

    async def get_folder(self, uuid: str) -> Folder:
        """One folder."""
        return await self._one(Folder, "folder", "GET", f"{_FOLDERS}/{segment(uuid)}")

    async def create_folder(
        self,
        name: str,
        kind: str,
        *,
        parent_uuid: str | None = None,
        emoji_slug: str = "file_folder",
        settle: float = SETTLE,
    ) -> Folder:
        """Create a folder, or return the one that already has this name, kind and parent."""
        body = payload(name=name, kind=kind, parent_uuid=parent_uuid, emoji_slug=emoji_slug)

        async def look() -> Folder | None:
            folders = await self.list_folders(kind)
            return next((f for f in folders if (f.name, f.parent_uuid) == (name, parent_uuid)), None)

        try:
            return await look() or await create_once(
                lambda: self._one(Folder, "folder", "POST", _FOLDERS, body=body), look, settle
            )
        except APIError as error:
            if error.reason == "duplicateName" and (folder := await look()):
                return folder
            raise

    async def update_folder(
        self,
        uuid: str,
        *,
        name: str | Keep = KEEP,
        emoji_slug: str | Keep = KEEP,
        parent_uuid: str | Keep | None = KEEP,
    ) -> Folder:
        """Rename or move a folder. A `parent_uuid` of None moves it to the top."""
        body = changes(name=name, emoji_slug=emoji_slug, parent_uuid=parent_uuid)
        return await self._one(Folder, "folder", "PUT", f"{_FOLDERS}/{segment(uuid)}", body=body)

    async def delete_folder(self, uuid: str) -> None:
        """Delete a folder."""
        await self._delete(f"{_FOLDERS}/{segment(uuid)}")
