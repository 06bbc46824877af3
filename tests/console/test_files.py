import re
from importlib.resources import files

import httpx

from fanline.settings import Settings
from fanline.web.app import create_app


async def test_every_file_is_linked_and_served_under_the_policy():
    transport = httpx.ASGITransport(create_app(Settings.model_construct(admin_token="secret")))
    async with httpx.AsyncClient(transport=transport, base_url="http://ops.test") as http:
        page = await http.get("/console/", follow_redirects=True)
        assert page.url.path == "/console"
        assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        wanted, served = set(re.findall(r'"console/([\w.-]+)"', page.text)), {"index.html"}
        while wanted:
            served.add(name := wanted.pop())
            file = await http.get(f"/console/{name}")
            assert file.status_code == 200, name
            wanted |= set(re.findall(r'from "\./([\w.-]+)"', file.text)) - served
        assert served == {each.name for each in (files("fanline.web.console") / "static").iterdir()}
        unchanged = await http.get("/console", headers={"if-none-match": page.headers["etag"]})
        assert unchanged.status_code == 304
        for name in ("routes.py", "..%2Froutes.py"):
            assert (await http.get(f"/console/{name}")).status_code == 404
