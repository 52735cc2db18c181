"""Who the token is, and what it has left to spend."""

from cargo_prefect.api.base import Model, Resource


class Workspace(Model):
    """The Cargo workspace that a token belongs to.

    Attributes:
        uuid: Its id, as `CARGO_WORKSPACE_UUID` takes it.
        name: Its name.
    """

    uuid: str
    name: str = ""


class User(Model):
    """The Cargo user that a token acts as.

    Attributes:
        uuid: Their id.
        email: Their address.
    """

    uuid: str
    email: str | None = None


class Subscription(Model):
    subscription_available_credits_count: float
    additional_available_credits_count: float
    subscription_credits_used_count: float


class Identity(Resource):
    async def get_workspace(self) -> Workspace:
        """The token's workspace. Raises if the credentials name another."""
        return Workspace.parse(await self._read_workspace())

    async def get_user(self) -> User:
        """The user that the token acts as."""
        return await self._one(User, "user", "GET", "userManagement/users/current")

    async def get_balance(self) -> float:
        """The credits left. Only an admin's token may ask."""
        plan = await self._one(Subscription, "subscription", "GET", "billing/subscriptions")
        available = plan.subscription_available_credits_count + plan.additional_available_credits_count
        return available - plan.subscription_credits_used_count
