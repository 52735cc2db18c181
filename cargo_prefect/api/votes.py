"""Votes on replies. They are feedback only: the agent does not change."""

from cargo_prefect.api.base import Model, Resource, payload


class Vote(Model):
    chat_uuid: str
    message_uuid: str
    is_upvoted: bool


class Votes(Resource):
    async def set_vote(self, chat_uuid: str, message_uuid: str, *, up: bool) -> Vote:
        """Vote a reply up or down, in place of any earlier vote on it."""
        body = payload(chat_uuid=chat_uuid, message_uuid=message_uuid, is_upvoted=up)
        return await self._one(Vote, "vote", "PUT", "ai/votes", body=body)

    async def list_votes(self, chat_uuid: str) -> list[Vote]:
        """The votes on a chat's replies."""
        return await self._many(Vote, "votes", "GET", "ai/votes/list", query={"chatUuid": chat_uuid})
