"""Folders. Each holds one kind of thing, such as agents or files."""

from cargo_prefect.api.agents import KEEP, Keep, changes
from cargo_prefect.api.base import Model, Resource, payload, segment
from cargo_prefect.api.errors import APIError
from cargo_prefect.api.once import SETTLE, create_once

_FOLDERS = "workspaceManagement/folders"


class Folder(Model):
    """A folder in Cargo's workspace.

    Attributes:
        uuid: Its id.
        name: Its name.
        kind: What it holds, such as `agent`, `file` or `mcpServer`.
        parent_uuid: The folder above it, or None at the top.
        emoji_slug: The name of its emoji.
        is_read_only: Whether Cargo marks it as read-only.
    """

    uuid: str
    name: str
    kind: str
    parent_uuid: str | None = None
    emoji_slug: str | None = None
    is_read_only: bool = False


class Folders(Resource):
    async def list_folders(self, kind: str | None = None) -> list[Folder]:
        """List the workspace's folders.

        Args:
            kind: Only those that hold this kind of thing, such as `agent`, `file` or `mcpServer`.
        """
        folders = await self._many(Folder, "folders", "GET", f"{_FOLDERS}/list")
        return [folder for folder in folders if kind in (None, folder.kind)]

    async def get_folder(self, uuid: str) -> Folder:
        """Read one folder.

        Args:
            uuid: The folder's uuid, from `list_folders`.
        """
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
        """Create a folder, or return the one that already has this name, kind and parent.

        Args:
            name: The folder's own name, not a path.
            kind: What it will hold, such as `agent`, `file` or `mcpServer`.
            parent_uuid: The folder to put it in. Without one it is at the top.
            emoji_slug: The name of the emoji that Cargo shows beside it.
            settle: Seconds to look for the result after a lost reply, before the request is sent again.
        """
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
        """Rename or move a folder. Fields that are left out stay as they are.

        Args:
            uuid: The folder's uuid.
            name: Its new name.
            emoji_slug: The name of the emoji that Cargo shows beside it.
            parent_uuid: The folder to move it to. None moves it to the top.
        """
        body = changes(name=name, emoji_slug=emoji_slug, parent_uuid=parent_uuid)
        return await self._one(Folder, "folder", "PUT", f"{_FOLDERS}/{segment(uuid)}", body=body)

    async def delete_folder(self, uuid: str) -> None:
        """Delete a folder.

        Args:
            uuid: The folder's uuid. A folder that is already gone is no error.
        """
        await self._delete(f"{_FOLDERS}/{segment(uuid)}")
