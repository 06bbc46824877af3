"""Who may call the admin API. No request here leaves the process."""

import re

import httpx
import pytest

from fanline.settings import Settings
from fanline.web.app import create_app
from fanline.web.guard import MAX_ADMIN_REQUEST_BYTES

LOCAL = ("127.0.0.1", 1)
LET_IN = 404  # Past the guard, /retry/nothing is no route.


def client(peer=LOCAL, **tokens):
    transport = httpx.ASGITransport(create_app(Settings.model_construct(**tokens)), client=peer)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost:8000")


def bearer(token):
    return {"authorization": f"Bearer {token}"}


async def test_each_token_opens_only_its_own_routes():
    async with client(api_token="for-posts", admin_token="for-admin") as http:
        paths = (await http.get("/openapi.json")).json()["paths"]
        routes = [
            (method, re.sub(r"{\w+}", "1", path))
            for path, operations in paths.items()
            for method, operation in operations.items()
            if operation.get("security") == [{"admin": []}]
        ]
        assert len(routes) >= sum(path.startswith("/retry") for path in paths) > 15
        for method, path in [*routes, ("GET", "/metrics"), ("GET", "/retry/stats?token=for-admin")]:
            for headers in ({}, bearer("for-posts"), bearer("for-admin2")):
                refused = await http.request(method, path, headers=headers)
                assert refused.status_code == 401, path
                assert "FANLINE_ADMIN_TOKEN" in refused.json()["detail"]
        assert (await http.get("/posts/1", headers=bearer("for-admin"))).status_code == 401
        far = bearer("for-admin") | {"host": "ops.test", "x-forwarded-for": "192.0.2.1"}
        assert (await http.get("/retry/nothing", headers=far)).status_code == LET_IN
        assert (await http.get("/console")).status_code == 200


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_without_the_token_no_other_site_reads_or_acts(method):
    async with client(api_token="for-posts") as http:
        for headers in (
            {"origin": "https://site.test"},
            {"origin": "http://localhost:3000"},
            {"origin": "null"},
            {"sec-fetch-site": "cross-site"},
            {"sec-fetch-site": "same-site"},
            {"host": "site.test:8000", "sec-fetch-site": "same-origin"},
            {"host": "localhost.site.test"},
            {"x-forwarded-for": "192.0.2.1"},
        ):
            for path in ("/retry/nothing", "/metrics"):
                assert (await http.request(method, path, headers=headers)).status_code == 403
        for headers in ({}, {"origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}):
            answer = await http.request(method, "/retry/nothing", headers=headers)
            assert answer.status_code == LET_IN
            assert answer.headers["cache-control"] == "no-store"
            assert "access-control-allow-origin" not in answer.headers


async def test_without_the_token_only_this_machine_may_call():
    async with client(peer=("192.0.2.1", 1)) as http:
        assert (await http.get("/retry/nothing")).status_code == 403


async def test_an_admin_body_has_a_limit_of_its_own():
    async with client() as http:
        for size, status in ((MAX_ADMIN_REQUEST_BYTES, LET_IN), (MAX_ADMIN_REQUEST_BYTES + 1, 413)):
            assert (await http.put("/retry/nothing", content=b" " * size)).status_code == status
