import re

from pydantic import TypeAdapter

from fanline.web.admin import controls, overview
from tests.admin.billing import OPEN


async def test_every_admin_route_says_what_it_answers(admin):
    paths = (await admin.get("/openapi.json")).json()["paths"]
    undescribed = [
        f"{method} {path}"
        for path, operations in paths.items()
        for method, operation in operations.items()
        if path.startswith("/retry/")
        and not any(c.get("schema") for c in operation["responses"]["200"]["content"].values())
    ]
    assert undescribed == []


async def test_an_answer_has_just_the_fields_of_its_schema(billing, admin):
    await billing.dead_letter([1])
    names = {"name": "billing", "task_type": "billing", "kind": "no_relay"}
    checked = 0
    for route in (*overview.router.routes, *controls.router.routes):
        [method] = route.methods
        if (
            answer := await admin.request(method, f"/retry{route.path.format(**names)}")
        ).is_success:
            model, checked = TypeAdapter(route.response_model), checked + 1
            assert model.dump_python(model.validate_json(answer.text), mode="json") == answer.json()
    assert checked >= 9


async def test_no_route_that_changes_anything_ignores_an_unknown_parameter(admin):
    paths = (await admin.get("/openapi.json")).json()["paths"]
    changing = [
        (method, re.sub(r"{\w+}", "1", path))
        for path, operations in paths.items()
        for method in operations
        if path.startswith("/retry/") and method != "get"
    ]
    assert len(changing) >= 16
    for method, path in changing:
        answer = await admin.request(method, f"{path}?dryrun=true", json={})
        assert answer.status_code == 422, path
        assert re.search("dryrun|no query string", answer.json()["detail"]), path


async def test_a_dry_run_in_the_body_of_a_call_that_reads_none_changes_nothing(billing, admin):
    await billing.dead_letter([1])
    await billing.until_open(1)

    answer = await admin.post("/retry/dead-letters/discard?all=true", json={"dry_run": True})

    assert answer.status_code == 422 and "takes no body" in answer.json()["detail"]
    assert await billing.pipeline.value(OPEN) == 1
