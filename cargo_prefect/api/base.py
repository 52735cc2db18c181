"""What every resource module builds on: the model base class, and typed and paged requests."""

from collections.abc import AsyncIterator, Mapping
from functools import cache
from typing import Any, Self
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from cargo_prefect.api.errors import InputError, NotFoundError, ProtocolError
from cargo_prefect.api.secrets import mask
from cargo_prefect.api.transport import Transport

JSON = dict[str, Any]

PAGE_SIZE = 100

_camel = cache(to_camel)


class Model(BaseModel):
    """An entity of Cargo's. Unknown fields are kept, enums are plain text, and secrets are masked."""

    model_config = ConfigDict(
        extra="allow",
        alias_generator=to_camel,
        populate_by_name=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Read an entity from Cargo's JSON, or raise `ProtocolError`.

        Args:
            data: The JSON value. Its secrets are masked.
        """
        try:
            return cls.model_validate(mask(data))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        field = ".".join(map(str, first["loc"]))
        raise ProtocolError(f"Cargo sent a {cls.__name__} that we cannot read ({field}: {first['msg']}).")

    def to_json(self) -> JSON:
        """The fields that Cargo sent, under its own names."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


def payload(**fields: Any) -> JSON:
    """A body or query in Cargo's spelling, without the fields that are None."""
    return {_camel(name): value for name, value in fields.items() if value is not None}


def segment(text: str) -> str:
    """`text` as one segment of a path, so that an id can never name another route."""
    if str(text) in ("", ".", ".."):
        raise InputError(f"{text!r} is not a valid id or file name.")
    return quote(str(text), safe="")


class Resource(Transport):
    """Base of the client's parts, one for each kind of resource."""

    async def _one[M: Model](self, model: type[M], key: str, method: str, path: str, **options: Any) -> M:
        return model.parse((await self.request(method, path, expect=key, **options))[key])

    async def _many[M: Model](
        self, model: type[M], key: str, method: str, path: str, **options: Any
    ) -> list[M]:
        return [model.parse(item) for item in (await self.request(method, path, expect=key, **options))[key]]

    async def _delete(self, path: str, **options: Any) -> None:
        """Delete something, and accept that it is already gone.

        Absent is what was asked for, and is what a repeat after a lost reply finds.
        """
        try:
            await self.request("DELETE", path, **options)
        except NotFoundError:
            return

    async def _pages(
        self, key: str, method: str, path: str, filters: Mapping[str, Any], *, identity: str = "uuid"
    ) -> AsyncIterator[JSON]:
        """Each item of a `limit`/`offset` list once. A short page does not prove the end."""
        seen: set[str] = set()
        offset = repeats = longest = 0
        previous: list[str] = []
        while True:
            window = {**filters, "limit": PAGE_SIZE, "offset": offset}
            where = {"query": window} if method == "GET" else {"body": window}
            page = (await self.request(method, path, expect=key, safe=True, **where))[key]  # type: ignore[arg-type]
            ids = [item[identity] for item in page]
            # A list that grows at the front keeps pushing its last items past the offset.
            if not page or (len(page) < longest and seen.issuperset(ids)):
                return
            longest = max(longest, len(page))
            repeats = repeats + 1 if ids == previous else 0
            if repeats == 8:
                raise ProtocolError(f"Cargo ignores the offset of {method} {path}, so it cannot be paged.")
            previous, offset = ids, offset + len(page)
            for item in page:
                if item[identity] not in seen:
                    seen.add(item[identity])
                    yield item
            if offset == 1:  # No server caps its pages at one item.
                return

    async def _all[M: Model](
        self, model: type[M], key: str, method: str, path: str, filters: Mapping[str, Any], **options: str
    ) -> list[M]:
        return [model.parse(item) async for item in self._pages(key, method, path, filters, **options)]
