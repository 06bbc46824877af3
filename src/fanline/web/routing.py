"""What the routes of the pipeline and of every app share.

The server turns errors into problem documents, and puts `pool` in `app.state`.
"""

from typing import Annotated

from fastapi import Depends, Request

from fanline.postgres.database import Pool


class Problem(Exception):
    """Ends a request with an RFC 9457 problem document. `detail` names the cause and the remedy."""

    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


async def _pool(request: Request) -> Pool:
    pool: Pool = request.app.state.pool
    return pool


Database = Annotated[Pool, Depends(_pool)]
