"""The routes for a user's settings, follows, blocks, mutes and erasure."""

from fastapi import APIRouter
from pydantic import BaseModel, Field, StrictBool

from fanline.web.routing import Database, Hint, Id, fetch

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
    [(verified, push)] = await fetch(
        pool,
        "SELECT verified, push FROM fanline.set_user(%s, %s, %s)",
        [user_id, changes.verified, changes.push],
    )
    return User(id=user_id, verified=verified, push=push)


@router.delete("", status_code=204)
async def erase_user(user_id: Id, pool: Database, hint: Hint) -> None:
    """Erases the user's posts, follows, blocks, mutes, devices, timeline and counts, for good."""
    await fetch(pool, "SELECT fanline.erase_user(%s)", [user_id])
    hint.nudge()


@router.put("/following/{other_id}", status_code=204)
async def follow(user_id: Id, other_id: Id, pool: Database, hint: Hint) -> None:
    """The other's earlier posts join the timeline too. Refused across a block."""
    await fetch(pool, "SELECT fanline.follow(%s, %s)", [user_id, other_id])
    hint.nudge()


@router.delete("/following/{other_id}", status_code=204)
async def unfollow(user_id: Id, other_id: Id, pool: Database, hint: Hint) -> None:
    await fetch(pool, "SELECT fanline.unfollow(%s, %s)", [user_id, other_id])
    hint.nudge()


@router.put("/blocks/{other_id}", status_code=204)
async def block(user_id: Id, other_id: Id, pool: Database, hint: Hint) -> None:
    """Ends the follows between the two, both ways, and refuses new ones."""
    await fetch(pool, "SELECT fanline.block(%s, %s)", [user_id, other_id])
    hint.nudge()


@router.delete("/blocks/{other_id}", status_code=204)
async def unblock(user_id: Id, other_id: Id, pool: Database) -> None:
    """The follows that the block ended stay ended."""
    await fetch(pool, "SELECT fanline.unblock(%s, %s)", [user_id, other_id])


@router.put("/mutes/{other_id}", status_code=204)
async def mute(user_id: Id, other_id: Id, pool: Database) -> None:
    """Hides the other's posts and pushes, and keeps the follow."""
    await fetch(pool, "SELECT fanline.mute(%s, %s)", [user_id, other_id])


@router.delete("/mutes/{other_id}", status_code=204)
async def unmute(user_id: Id, other_id: Id, pool: Database) -> None:
    await fetch(pool, "SELECT fanline.unmute(%s, %s)", [user_id, other_id])
