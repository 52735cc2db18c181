"""The credentials block, which the tasks take. It loads whenever Prefect starts, so it imports little."""

from abc import ABC
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from prefect.blocks.abstract import CredentialsBlock
from prefect.blocks.core import Block
from pydantic import ConfigDict, Field, ModelWrapValidatorHandler, SecretStr, model_validator
from pydantic.json_schema import SkipJsonSchema
lazy from prefect.cache_policies import STABLE_TRANSFORMS

from cargo_prefect.api.environment import DEFAULT_BASE_URL, credentials_from_env
from cargo_prefect.api.errors import InputError, near_matches
lazy from cargo_prefect.api.client import CargoClient

# What Prefect itself adds when it serialises a block.
_PREFECT_FIELDS = ("block_type_slug", "_block_document_id", "_block_document_name", "_is_anonymous")


class CargoBlock(Block, ABC):
    """What our blocks have in common: they refuse unknown fields, and trim the text that is pasted in."""

    model_config = ConfigDict(hide_input_in_errors=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        """Prefect keeps an unknown field and shows it unmasked, so a misspelt token would leak."""
        for name in data if isinstance(data, Mapping) else ():
            if name not in cls.model_fields and name not in _PREFECT_FIELDS:
                raise InputError(
                    f"{cls.__name__} has no field {name!r}.{near_matches(name, cls.model_fields)}"
                )
        return data

    if TYPE_CHECKING:
        # As Prefect declares these two, no task would take their result.
        @classmethod
        def load(cls, name: str, validate: bool = True, client: Any = None) -> Self: ...

        @classmethod
        async def aload(cls, name: str, validate: bool = True, client: Any = None) -> Self: ...


class CargoCredentials(CargoBlock, CredentialsBlock):
    """An API token for a Cargo workspace, for running its AI agents.

    Args:
        api_token: A token from your Cargo workspace's settings.
        base_url: Change it only to use the emulator.
        workspace_uuid: If set, nothing is written unless the token belongs to this workspace.

    Example:
        ```python
        from cargo_prefect import CargoCredentials

        cargo = CargoCredentials.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "Cargo Credentials"
    _block_type_slug = "cargo-credentials"

    api_token: SecretStr = Field(
        title="API token", description="A token from your Cargo workspace's settings."
    )
    base_url: str = Field(
        default=DEFAULT_BASE_URL, title="Base URL", description="Change it only to use the emulator."
    )
    # The form would otherwise ask for a choice between "str" and "None".
    workspace_uuid: str | SkipJsonSchema[None] = Field(
        default=None,
        title="Workspace UUID",
        description="If set, nothing is written unless the token belongs to this workspace.",
    )

    @model_validator(mode="wrap")
    @classmethod
    def _has_token(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Refuse a block with no token, which Prefect's form saves without complaint."""
        if isinstance(data, Mapping) and data.keys() <= {*cls.model_fields, *_PREFECT_FIELDS}:
            token = data.get("api_token") or ""
            if not str(token.get_secret_value() if isinstance(token, SecretStr) else token).strip():
                raise InputError(
                    "The Cargo Credentials block has no API token. Make one in your workspace's settings."
                )
        return validate(data)

    @classmethod
    def from_env(cls) -> Self:
        """Read `CARGO_API_TOKEN`, and `CARGO_BASE_URL` and `CARGO_WORKSPACE_UUID` if they are set."""
        token, base_url, workspace_uuid = credentials_from_env()
        return cls(api_token=SecretStr(token), base_url=base_url, workspace_uuid=workspace_uuid)

    def get_client(self) -> CargoClient:
        """A new async client, for use in `async with`. It cannot be shared between event loops."""
        if set(token := self.api_token.get_secret_value()) == {"*"}:
            raise InputError(
                "The block's API token is a row of asterisks. Prefect's UI saves that in its place when a "
                "Cargo Agent block is edited there. Enter the token again in the Cargo Credentials block."
            )
        # A client cannot be pickled, which Prefect would try when it makes the cache key of a user's task.
        STABLE_TRANSFORMS[CargoClient] = CargoClient.fingerprint
        return CargoClient(token, self.base_url, self.workspace_uuid or None)
