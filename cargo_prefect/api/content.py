"""Files, by uuid or by path, and the libraries that hold them."""

import mimetypes
from collections.abc import Mapping
from functools import cache
from typing import Any

from cargo_prefect.api.agents import KEEP, UUID, Keep, changes
from cargo_prefect.api.base import JSON, Model, Resource, payload, segment
from cargo_prefect.api.errors import InputError, ProtocolError
from cargo_prefect.api.once import SETTLE, create_once

MAX_FILE_BYTES = 100_000_000
ROOT = "cargo-prefect"
"""The folder that holds all that this package stores."""

_OFFICE = "application/vnd.openxmlformats-officedocument"
_MORE_TYPES = {
    ".md": "text/markdown",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
}


class File(Model):
    """A file stored on Cargo, without its content.

    Attributes:
        uuid: Its id.
        name: Its name, without the folders of its path.
        path: Its path. Known only when the file was asked for by path.
        size: Its size in bytes.
        content_type: Its MIME type.
        folder_uuid: The folder that holds it.
        library_uuid: The library that it came from.
        open_ai_file_id: Its id in the search index.
        is_indexed_in_open_ai_vector_store: Whether agents can search it yet. `is_searchable` is the same.
    """

    uuid: str
    name: str
    path: str | None = None
    size: int | None = None
    content_type: str | None = None
    folder_uuid: str | None = None
    library_uuid: str | None = None
    open_ai_file_id: str | None = None
    is_indexed_in_open_ai_vector_store: bool = False

    @property
    def is_searchable(self) -> bool:
        return self.is_indexed_in_open_ai_vector_store


class Library(Model):
    """A set of files that a connector keeps filled from another service.

    Attributes:
        uuid: Its id.
        name: Its name.
        kind: Cargo's kind of library.
        folder_uuid: The folder that holds it.
        connector_uuid: The connector that fills it.
        extractor_slug: Which of that connector's extractors fetches the files.
        config: The extractor's settings.
    """

    uuid: str
    name: str
    kind: str | None = None
    folder_uuid: str | None = None
    connector_uuid: str | None = None
    extractor_slug: str | None = None
    config: JSON | None = None


class Content(Resource):
    async def upload_file(
        self, path: str, content: bytes | str, *, content_type: str | None = None, index: bool = True
    ) -> File:
        """Store a file on Cargo, overwriting what is at its path. Nothing is mirrored to git.

        Args:
            path: Where to store it on Cargo, such as `notes/pricing.md`. This is not a local path.
            content: Bytes, or text to store as UTF-8. It cannot be empty or over 100 MB.
            content_type: Its MIME type. By default the path's extension decides.
            index: Whether Cargo should index it, so that agents can search it.
        """
        data = content.encode() if isinstance(content, str) else content
        if not 0 < len(data) <= MAX_FILE_BYTES:
            raise InputError(f"{path} is {'over 100 MB' if data else 'empty'}, so Cargo cannot store it.")
        query = payload(
            index_mode="vectorStore" if index else None,
            mirror_to_context=False,
            content_type=content_type or _content_type(path),
        )
        return _located(await self.request("PUT", _object(path), query=query, content=data, expect="file"))

    async def list_files(
        self, *, folder_uuid: str | None = None, library_uuid: str | None = None
    ) -> list[File]:
        """List the workspace's files. They have no `path`; `find_files` gives that.

        Args:
            folder_uuid: Only those in this folder.
            library_uuid: Only those of this library.
        """
        query = payload(folder_uuid=folder_uuid, library_uuid=library_uuid)
        return await self._many(File, "files", "GET", "content/files/list", query=query)

    async def find_files(self, prefix: str = "") -> list[File]:
        """List files by path, each with its `path` set.

        Args:
            prefix: What their paths start with, such as `notes/`. Empty for all.
        """
        files: list[File] = []
        cursors: list[str | None] = [None]
        while True:
            query = payload(prefix=prefix or None, cursor=cursors[-1], limit=1000)
            page = await self.request("GET", "content/objects", query=query, expect="objects")
            files += map(_located, page["objects"])
            if not page.get("nextCursor"):
                return files
            if page["nextCursor"] in cursors:
                raise ProtocolError("Cargo ignores the cursor of GET content/objects, so it cannot be paged.")
            cursors.append(page["nextCursor"])

    async def get_file(self, file: str) -> File:
        """Read a file's details, such as whether it is searchable yet.

        Args:
            file: The file's uuid, or its path on Cargo.
        """
        if UUID.fullmatch(file):
            return await self._one(File, "file", "GET", f"content/files/{file}")
        return _located(await self.request("GET", _object(file), query={"meta": True}, expect="file"))

    async def read_file(self, file: str, *, signature: bytes = b"") -> bytes:
        """Download a file's content.

        Args:
            file: The file's uuid, or its path on Cargo.
            signature: Bytes that the content must start with. A reply that lacks them is fetched again.
        """
        route = f"content/files/{file}/raw" if UUID.fullmatch(file) else _object(file)
        content: bytes = await self.request("GET", route, raw=True, signature=signature)
        return content

    async def update_file(
        self, uuid: str, *, name: str | Keep = KEEP, folder_uuid: str | Keep | None = KEEP
    ) -> File:
        """Rename or move a file.

        Args:
            uuid: The file's uuid.
            name: Its new name.
            folder_uuid: The folder to move it to. None moves it to the top.
        """
        body = changes(name=name, folder_uuid=folder_uuid)
        return await self._one(File, "file", "PUT", f"content/files/{segment(uuid)}", body=body)

    async def delete_file(self, file: str) -> None:
        """Delete a file. A release that lists it can no longer read it.

        Args:
            file: The file's uuid, or its path on Cargo.
        """
        await self._delete(f"content/files/{file}" if UUID.fullmatch(file) else _object(file))

    async def list_libraries(self) -> list[Library]:
        """The workspace's libraries."""
        return await self._many(Library, "libraries", "GET", "content/libraries/list")

    async def get_library(self, uuid: str) -> Library:
        """Read one library.

        Args:
            uuid: The library's uuid, from `list_libraries`.
        """
        return await self._one(Library, "library", "GET", f"content/libraries/{segment(uuid)}")

    async def create_library(
        self,
        name: str,
        *,
        connector_uuid: str,
        extractor_slug: str,
        config: Mapping[str, Any] | None = None,
        folder_uuid: str | None = None,
        settle: float = SETTLE,
    ) -> Library:
        """Create a library that a connector fills, once even if the reply is lost.

        Args:
            name: The library's name, by which a spec's `cargo_library` finds it.
            connector_uuid: The connector that fills it, from `list_connectors`.
            extractor_slug: Which of that connector's extractors fetches the files.
            config: The extractor's settings, in Cargo's form.
            folder_uuid: A folder to put it in.
            settle: Seconds to look for the result after a lost reply, before the request is sent again.
        """
        body = payload(
            name=name,
            connector_uuid=connector_uuid,
            extractor_slug=extractor_slug,
            config=config or {},
            folder_uuid=folder_uuid,
        )
        before = {library.uuid for library in await self.list_libraries()}

        async def look() -> Library | None:
            libraries = await self.list_libraries()
            return next((each for each in libraries if each.name == name and each.uuid not in before), None)

        return await create_once(
            lambda: self._one(Library, "library", "POST", "content/libraries/create", body=body), look, settle
        )

    async def update_library(
        self,
        uuid: str,
        *,
        name: str | Keep = KEEP,
        config: Mapping[str, Any] | Keep = KEEP,
        folder_uuid: str | Keep | None = KEEP,
    ) -> Library:
        """Change a library. Fields that are left out stay as they are.

        Args:
            uuid: The library's uuid.
            name: Its new name.
            config: The extractor's new settings.
            folder_uuid: The folder to move it to. None moves it to the top.
        """
        body = changes(name=name, config=config, folder_uuid=folder_uuid)
        return await self._one(Library, "library", "PATCH", f"content/libraries/{segment(uuid)}", body=body)

    async def delete_library(self, uuid: str) -> None:
        """Delete a library. Cargo refuses while it holds files.

        Args:
            uuid: The library's uuid, from `list_libraries`.
        """
        await self._delete(f"content/libraries/{segment(uuid)}")


def _object(path: str) -> str:
    return "content/objects/" + "/".join(map(segment, path.removeprefix("/").split("/")))


def _located(reply: JSON) -> File:
    return File.parse({**reply["file"], "path": reply.get("path")})


@cache
def _types() -> dict[str, str]:
    # Python's own table: the machine's differs, and Windows calls a CSV file a spreadsheet.
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


def _content_type(path: str) -> str:
    return _types().get("." + path.rpartition(".")[2].lower(), "application/octet-stream")


def agent_folder(agent_uuid: str) -> str:
    """The path of the folder that holds an agent's stored files."""
    return f"{ROOT}/{agent_uuid}/"
