"""The routes for a user's settings, follows, blocks, mutes and erasure."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, StrictBool

from fanline.producers.routing import Id, fetch
from fanline.web.routing import Database

router = APIRouter(tags=["Users"], prefix="/users/{user_id}")


class UserChanges(BaseModel, extra="forbid"):
    """What is left out stays as it is."""

    verified: StrictBool | None = Field(None, description="Their posts take the vip lane.")
    push: StrictBool | None = Field(None, description="False opts out of push notifications.")


class User(BaseModel):
    id: Id
    verified: bool
    push: bool


@router.put("")
async def set_user(user_id: Id, changes: UserChanges, pool: Database) -> User:
    """A user needs no such call in order to post or follow."""
    query = "SELECT verified, push FROM fanline.set_user(%s, %s, %s)"
    [(verified, push)] = await fetch(pool, query, [user_id, changes.verified, changes.push])
    return User(id=user_id, verified=verified, push=push)


@router.delete("", status_code=204)
async def erase_user(user_id: Id, request: Request) -> None:
    """Erases the user's posts, follows, blocks, mutes, devices, timeline and counts, for good."""
    await fetch(request.app.state.pool, "SELECT fanline.erase_user(%s)", [user_id])


def _relation(method: str, path: str, function: str, text: str = "") -> None:
    """Adds the route that calls this SQL function for the two users. `text` describes it."""

    @router.api_route(path, methods=[method], name=function, description=text, status_code=204)
    async def route(user_id: Id, other_id: Id, request: Request) -> None:
        await fetch(
            request.app.state.pool, f"SELECT fanline.{function}(%s, %s)", [user_id, other_id]
        )


_FOLLOW, _BLOCK, _MUTE = "/following/{other_id}", "/blocks/{other_id}", "/mutes/{other_id}"
_relation("PUT", _FOLLOW, "follow", "Brings in the other's earlier posts. Refused across a block.")
_relation("DELETE", _FOLLOW, "unfollow")
_relation("PUT", _BLOCK, "block", "Ends the follows between the two, and refuses new ones.")
_relation("DELETE", _BLOCK, "unblock", "The follows that the block ended stay ended.")
_relation("PUT", _MUTE, "mute", "Hides the other's posts and pushes, and keeps the follow.")
_relation("DELETE", _MUTE, "unmute")
