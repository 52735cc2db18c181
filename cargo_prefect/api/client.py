"""The client, put together from one part for each kind of resource."""

from cargo_prefect.api.batches import Batches
from cargo_prefect.api.chats import Chats
from cargo_prefect.api.messages import Messages
from cargo_prefect.api.releases import Releases
from cargo_prefect.api.workspace import Identity


class CargoClient(Batches, Chats, Identity, Messages, Releases):
    """An async client for Cargo's HTTP API, bound to the event loop that first uses it.

    ```python
    async with CargoCredentials.from_env().get_client() as client:
        agents = await client.list_agents()
    ```
    """
