"""Documents that agents write. A document's versions share its uuid, and differ in `created_at`."""

from datetime import UTC, datetime
from uuid import uuid4

from cargo_prefect.api.base import Model, Resource, segment
from cargo_prefect.api.errors import InputError, NotFoundError
from cargo_prefect.api.once import SETTLE, create_once


class Document(Model):
    """One version of a document that an agent wrote.

    Attributes:
        uuid: The document's id, which all its versions share.
        title: Its title.
        kind: Cargo's kind of document, such as `text`.
        content: Its text.
        created_at: When this version was made. It tells the versions apart.
    """

    uuid: str
    title: str | None = None
    kind: str
    content: str
    created_at: datetime


class Documents(Resource):
    async def get_document(self, uuid: str) -> Document:
        """Read a document's latest version.

        Args:
            uuid: The document's uuid, which all its versions share.
        """
        return await self._one(Document, "document", "GET", f"ai/documents/{segment(uuid)}")

    async def list_document_versions(self, uuid: str) -> list[Document]:
        """List a document's versions, oldest first.

        Args:
            uuid: The document's uuid, which all its versions share.
        """
        versions = await self._all(
            Document, "documents", "GET", "ai/documents/list", {"uuid": uuid}, identity="createdAt"
        )
        return sorted(versions, key=lambda version: version.created_at)

    async def create_document(
        self, title: str, content: str, *, kind: str = "text", uuid: str | None = None, settle: float = SETTLE
    ) -> Document:
        """Create a document or a new version of one, once even if the reply is lost.

        Args:
            title: Its title.
            content: Its whole text.
            kind: Cargo's kind of document.
            uuid: An existing document to add this version to. Without it, a new document is made.
            settle: Seconds to look for the result after a lost reply, before the request is sent again.
        """
        body = {"uuid": uuid or str(uuid4()), "kind": kind, "title": title, "content": content}

        async def latest() -> Document | None:
            try:
                return await self.get_document(body["uuid"])
            except NotFoundError:
                return None

        before = await latest() if uuid else None

        async def look() -> Document | None:
            found = await latest()
            return found if found and found != before and found.content == content else None

        return await create_once(
            lambda: self._one(Document, "document", "POST", "ai/documents", body=body), look, settle
        )

    async def reset_document(self, uuid: str, created_at: datetime) -> Document:
        """Take a document back to an earlier version. Every later version is deleted.

        Args:
            uuid: The document's uuid.
            created_at: The `created_at` of the version to keep, from `list_document_versions`.
        """
        if created_at.tzinfo is None:
            raise InputError("created_at needs a time zone. Pass the created_at of the version to keep.")
        moment = created_at.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        body = {"uuid": uuid, "createdAt": moment}
        return await self._one(Document, "document", "POST", "ai/documents/reset", body=body, safe=True)
