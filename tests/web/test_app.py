"""The guard, the problem documents and the probes. No request here leaves the process."""

import re

import pytest

from fanline.web.guard import MAX_REQUEST_BYTES
from tests.support.feeds import api_client

JSON = {"content-type": "application/json"}
HELLO = {"author_id": 1, "body": "hello"}


def assert_problem(response, status, words=""):
    assert response.status_code == response.json()["status"] == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert words in response.json()["detail"]


async def test_every_error_is_a_problem_document(api):
    assert_problem(await api.get("/nowhere"), 404, "/docs")
    assert_problem(await api.get("/users/x/timeline"), 422, "user_id: an id is a whole number")
    assert_problem(await api.get("/users/1/timeline?limit=201"), 422, "limit")
    assert_problem(await api.get("/users/1/timeline?cursor=x"), 422, "cursor")
    assert_problem(await api.post("/posts"), 422, "the request's body")
    assert_problem(await api.post("/posts", data=HELLO), 415, "application/json")
    for content in (b"{", b'"\xff"', b"[" * 100_000, b"9" * 5000):
        assert_problem(await api.post("/posts", content=content, headers=JSON), 400, "JSON")
    assert_problem(await api.post("/posts", content=b'{"\\ud800": 1}', headers=JSON), 422)
    wrong_method = await api.post("/posts/1")
    assert_problem(wrong_method, 405)
    assert wrong_method.headers["allow"] == "GET, DELETE"


async def test_a_body_past_the_limit_is_refused_without_being_read(api):
    assert_problem(await api.post("/posts", content=b" " * (MAX_REQUEST_BYTES + 1)), 413)
    sent = 0

    async def stream():
        nonlocal sent
        while sent < 10 * MAX_REQUEST_BYTES:
            sent += 1024
            yield b" " * 1024

    assert_problem(await api.post("/posts", content=stream(), headers=JSON), 413, "262,144")
    assert sent == MAX_REQUEST_BYTES + 1024


async def test_with_a_token_only_the_probes_and_docs_are_open(database_settings):
    async with api_client(database_settings.model_copy(update={"api_token": "sésame"})) as api:
        for given in ("", "Bearer", "Bearer sesame", "Bearer sésame2", "Basic sésame"):
            refused = await api.post("/posts", headers={b"authorization": given.encode()})
            assert_problem(refused, 401, "FANLINE_API_TOKEN")
            assert refused.headers["www-authenticate"] == "Bearer"
        assert_problem(await api.get("/users/1/timeline"), 401)
        right = {b"authorization": "bearer sésame".encode(), b"host": b"feeds.test"}
        assert (await api.post("/posts", json=HELLO, headers=right)).status_code == 201
        for path in ("/healthz", "/readyz", "/docs", "/openapi.json"):
            assert (await api.get(path)).status_code == 200
        paths = (await api.get("/openapi.json")).json()["paths"]
        assert "security" in paths["/posts"]["post"] and "security" not in paths["/readyz"]["get"]


async def test_the_docs_load_nothing_from_other_hosts_and_cannot_be_framed(api):
    page = await api.get("/docs")
    links = re.findall(r'(?:src=|href=|url: )"(.*?)"', page.text)
    assert len(links) == 4 and "//" not in page.text
    for link in links:
        assert (await api.get(f"/{link}")).status_code == 200
    policy = page.headers["content-security-policy"]
    assert "default-src 'self'" in policy and "frame-ancestors 'none'" in policy
    assert_problem(await api.get("/docs/redoc.standalone.js"), 404)


async def test_an_empty_cursor_is_the_first_page(api, feeds):
    post_id = await feeds.post(1)
    await feeds.drain()
    page = (await api.get("/users/1/timeline?cursor=")).json()
    assert [post["id"] for post in page["posts"]] == [str(post_id)]
    assert (await api.get("/users/1/timeline?cursor=0")).json()["posts"] == []


async def test_without_a_token_another_sites_page_cannot_write(api, feeds):
    for headers in (
        {"origin": "https://site.test"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "site.test:8000", "origin": "http://site.test:8000"},
        {"host": "127.0.0.1.site.test"},
    ):
        assert_problem(await api.post("/posts", json=HELLO, headers=headers), 403)
    assert_problem(await api.get("/users/1/timeline", headers={"host": "site.test"}), 403)
    assert await feeds.take() == []
    for headers in (
        {"origin": "http://localhost:8000", "sec-fetch-site": "same-origin"},
        {"host": "127.0.0.1"},
        {"host": "[::1]"},
        {"host": "[::1]:8000"},
    ):
        assert (await api.post("/posts", json=HELLO, headers=headers)).status_code == 201


async def test_a_missing_migration_makes_it_unready(api, feeds):
    await feeds.rows("DELETE FROM fanline.migrations WHERE name LIKE '%posts'")
    assert_problem(await api.get("/readyz"), 503, "fanline migrate")
    assert (await api.get("/healthz")).status_code == 200


async def test_lost_connections_cost_one_503(api, feeds):
    assert (await api.get("/posts/1")).status_code == 404
    await feeds.rows(
        """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
           WHERE datname = current_database() AND pid <> pg_backend_pid()
             AND backend_type = 'client backend'"""
    )
    lost = await api.post("/posts", json=HELLO)
    assert_problem(lost, 503, "PostgreSQL")
    assert lost.headers["retry-after"] == "1"
    assert (await api.post("/posts", json=HELLO)).status_code == 201


async def test_a_bug_is_not_hidden(api, feeds):
    await feeds.rows("DROP FUNCTION fanline.delete_post")
    with pytest.raises(Exception, match="delete_post"):
        await api.delete("/posts/1")
