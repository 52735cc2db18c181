"""Credentials from the vendor's environment variables."""

import os

from cargo_prefect.api.errors import InputError

DEFAULT_BASE_URL = "https://api.getcargo.io"


def credentials_from_env() -> tuple[str, str, str | None]:
    """The token, the base URL and the workspace."""
    if not (token := os.environ.get("CARGO_API_TOKEN", "").strip()):
        raise InputError(
            "CARGO_API_TOKEN is not set. Set it to a Cargo API token, or use a saved CargoCredentials block. "
            "To try things without an account, run `cargo-prefect demo`."
        )
    base_url = os.environ.get("CARGO_BASE_URL", "").strip() or DEFAULT_BASE_URL
    return token, base_url, os.environ.get("CARGO_WORKSPACE_UUID", "").strip() or None
