"""Votes on replies. They are feedback only: the agent does not change."""

from cargo_prefect.api.base import Model, Resource, payload


class Vote(Model):
    """Feedback on one reply.

    Attributes:
        chat_uuid: The chat that the reply is in.
        message_uuid: The reply.
        is_upvoted: True for up, and False for down.
    """

    chat_uuid: str
    message_uuid: str
    is_upvoted: bool


class Votes(Resource):
    async def set_vote(self, chat_uuid: str, message_uuid: str, *, up: bool) -> Vote:
        """Vote a reply up or down, in place of any earlier vote on it. The agent does not learn from it.

        Args:
            chat_uuid: The reply's `chat_uuid`.
            message_uuid: The reply's `message_uuid`.
            up: True for up, and False for down.
        """
        body = payload(chat_uuid=chat_uuid, message_uuid=message_uuid, is_upvoted=up)
        return await self._one(Vote, "vote", "PUT", "ai/votes", body=body)

    async def list_votes(self, chat_uuid: str) -> list[Vote]:
        """List the votes on a chat's replies.

        Args:
            chat_uuid: The chat's uuid, such as a reply's `chat_uuid`.
        """
        return await self._many(Vote, "votes", "GET", "ai/votes/list", query={"chatUuid": chat_uuid})
