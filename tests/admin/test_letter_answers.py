import jsonschema

LETTERS = "/retry/dead-letters"


async def test_every_answer_is_as_the_docs_describe_it(billing, admin):
    await billing.dead_letter(range(5))
    paths = (await admin.get("/openapi.json")).json()["paths"]
    unchecked = {(verb, path) for path in paths if path.startswith(LETTERS) for verb in paths[path]}

    async def call(verb, route, query="", letter=1, **options):
        response = await admin.request(
            verb, LETTERS + route.format(letter_id=letter) + query, **options
        )
        assert response.status_code == 200, response.text
        unchecked.discard((verb, LETTERS + route))
        content = paths[LETTERS + route][verb]["responses"]["200"]["content"]
        schema = content[response.headers["content-type"]]["schema"]
        if schema["type"] == "string":
            return response.text
        jsonschema.validate(response.json(), schema)
        assert response.json().keys() == schema["properties"].keys()
        return response.json()

    listed = await call("get", "", "?event_type=order.paid&since=1h")
    await call("get", "/groups")
    patch = [{"op": "add", "path": "/data/password", "value": "hunter22"}]
    assert (await call("patch", "", "?id=1&id=2", json=patch))["edited"] == 2
    shown = await call("get", "/{letter_id}")
    assert "password" in shown["preview"] and "hunter22" not in shown["preview"]
    assert "currency" in shown["original_preview"] and "password" not in shown["original_preview"]
    await call("put", "/{letter_id}/body", content=await call("get", "/{letter_id}/body"))
    await call("post", "/{letter_id}/restore")
    assert (await call("get", "/{letter_id}"))["original_preview"] is None
    assert len((await call("get", "/export", "?id=2&id=4")).splitlines()) == 2
    counted = await call("post", "/discard", f"?all=true&dry_run=true&as_of={listed['at']}")
    assert counted["discarded"] == listed["total"] == 5
    await call("post", "/{letter_id}/discard")
    await call("post", "/{letter_id}/retry", letter=2)
    assert (await call("post", "/retry", "?consumer=nobody"))["verdict"] == "nothing"
    await call("delete", "")
    await call("get", "/history")
    assert not unchecked
