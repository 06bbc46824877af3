import json
import subprocess

import jsonschema
import pytest

from tests.compatibility import story
from tests.compatibility.test_other_languages import NEEDS_NODE

APP = '''
from dataclasses import dataclass
import pydantic
from fanline import Consumer, Event, Exchange

class Address(pydantic.BaseModel):
    city: str

class Customer(pydantic.BaseModel):
    address: Address | None

@dataclass
class Order:
    order_id: int
    place: tuple[float, float]
    customer: Customer

billing = Consumer("billing")

@billing.transactional("order.paid", "odd/{type} ~", source="shop")
def issue(events: list[Event[Order]], db):
    """Issues an invoice."""

billing.external("stock.low", source=Exchange("warehouse"), data=Customer)(lambda event: None)
billing.on_dead("order.paid", source="shop")(lambda event, error, db: None)
billing.cron("0 * * * *", name="tidy")(lambda run: None)
billing.forward("invoice.issued", to=Exchange("ledger"), data=Order)
billing.external("untyped")(lambda event: None)
'''
VALIDATE = """
import { readFileSync } from "node:fs";
import { Parser } from "@asyncapi/parser";

const found = await new Parser().validate(readFileSync(0, "utf8"));
console.log(JSON.stringify(found.filter((each) => each.severity === 0)));
"""


@pytest.fixture
async def document(pipeline):
    pipeline.write_app(APP)
    return (
        await pipeline.cli(
            "schema", **{f"FANLINE_{n}_URL": "" for n in ("DATABASE", "AMQP", "REDIS")}
        )
    ).json


async def test_it_lists_what_is_consumed_and_forwarded_with_the_handlers_types(document):
    def channel_of(operation):
        return document["channels"][operation["channel"]["$ref"].rpartition("/")[2]]

    operations = document["operations"].values()
    assert {(each["action"], channel_of(each)["address"]) for each in operations} == {
        *(
            ("receive", name)
            for name in ("order.paid", "stock.low", "invoice.issued", "untyped", None)
        ),
        ("send", "invoice.issued"),
    }
    assert (
        document["operations"]["billing.receive.shop.order.paid"]["description"]
        == "Issues an invoice."
    )
    payload = document["channels"]["shop.order.paid"]["messages"]["billing"]["payload"]
    validator = jsonschema.Draft7Validator(
        {"allOf": [payload], "components": document["components"]}
    )
    order = {"order_id": 1, "place": [1.5, 2], "customer": {"address": {"city": "Oslo"}}}
    assert validator.is_valid(order)
    for wrong in ({"place": [1, "x"]}, {"customer": {"address": {}}}, {"order_id": "1"}):
        assert not validator.is_valid(order | wrong)


@pytest.mark.compatibility
async def test_the_official_parser_and_its_schema_accept_it(document, tmp_path):
    node, npm = (story.program(name, NEEDS_NODE) for name in ("node", "npm"))
    install = [
        npm,
        "install",
        "--prefix",
        ".",
        "--ignore-scripts",
        "--no-audit",
        "@asyncapi/parser@3.6.6",
    ]
    subprocess.run(install, cwd=tmp_path, check=True, timeout=200)
    (tmp_path / "validate.mjs").write_text(VALIDATE)

    def errors(checked):
        command, text = [node, "validate.mjs"], json.dumps(checked)
        return json.loads(subprocess.check_output(command, cwd=tmp_path, input=text, text=True))

    assert errors(document) == []
    assert errors(document | {"info": {}}) != []
