import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanline.errors import FanlineError
from fanline.masking import Masks

MASKS = Masks(["iban"])
NAMES = st.sampled_from(["a", "token", "IBAN", "db-password", 'x"token', "tokenizer"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text('"\\{}[]:, token'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
)


def without_secrets(value, mask):
    if isinstance(value, dict):
        return {
            name: mask(v) if MASKS.covers(name) and v is not None else without_secrets(v, mask)
            for name, v in value.items()
        }
    return [without_secrets(v, mask) for v in value] if isinstance(value, list) else value


@given(VALUES, st.sampled_from([None, 2]))
def test_just_the_sensitive_values_are_masked_and_an_edit_gets_them_back(value, indent):
    body = json.dumps(value, indent=indent).encode()
    shown = MASKS.in_body(body)
    masked = without_secrets(json.loads(shown), lambda mask: mask[:7])
    assert masked == without_secrets(value, lambda _: "[masked")
    assert MASKS.restore(shown, body) == body


def test_a_cut_body_and_an_escaped_name_are_masked():
    assert MASKS.in_body(b'{"\\u0069ban": "DE89') == b'{"\\u0069ban": "[masked 1]"'


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("password: hunter2 is wrong", "password: [masked] is wrong"),
        ("Authorization: Token abc", "Authorization: Token [masked]"),
        ("Cookie: sid=abc", "Cookie: [masked]"),
        ("Key (iban)=(DE89) exists", "Key (iban)=([masked]) exists"),
        ("{'credentials': {'a': 1, 'b': 2}, 'c': 3}", "{'credentials': [masked], 'c': 3}"),
        ("/pay?token=abc&x=1", "/pay?token=[masked]&x=1"),
        ("pin 500, line 1500", "pin [masked], line 1500"),
        ("InvalidToken: too old, max_tokens=9 secretary=Ann", None),
    ],
)
def test_what_an_error_quotes(text, shown):
    assert MASKS.hiding([(b'{"cvv": 500}', None)])(text) == (shown or text)


@pytest.mark.parametrize("name", ["API Key", "api.key", "user[password]", "\\u0069ban"])
def test_a_name_is_found_in_any_piece_of_a_body(name):
    assert MASKS.names_one(f'in a text", "{name}": 1'.encode())
    assert not MASKS.names_one(f'in a text", "a": "{name}"'.encode())


@pytest.mark.parametrize(
    "edited",
    [
        b'{"token": "[masked 2]"}',
        b'{"token": "[masked]"}',
        b'{"token": "Bearer [masked 1]"}',
        b'{"password": "[masked 1]"}',
    ],
)
def test_a_mask_that_hides_nothing_is_never_stored(edited):
    with pytest.raises(FanlineError, match="real value"):
        MASKS.restore(edited, b'{"token": "t"}')


@pytest.mark.slow
async def test_nothing_that_is_shown_has_a_secret_and_a_replay_has_them_all(app, pipeline):
    await app.declare("""
        shop = Consumer("shop", sensitive=["iban", "x-customer"])

        @shop.external("order.paid", retry=["50ms"])
        def pay(event):
            said = f"{event.data['to']['iban']} {event.data['password']} {event.headers}"
            if not event.data["ok"]:
                raise ValueError(said)
            open("paid", "w").write(said)
    """)
    data = {"to": {"iban": "DE89-3704"}, "password": "hunter2", "ok": False}
    headers = {"x-customer": "ada-l", "Authorization": "Bearer b34r3r"}
    [event] = await pipeline.emit("order.paid", data, headers=headers)
    [worker] = await pipeline.run("shop")
    await app.dead(1)
    editor = "cat >> edited < $1; sed -i s/false/true/ $1; true"
    results = [
        await pipeline.cli(*command.split(), EDITOR=f"sh -c '{editor}' -", VISUAL="")
        for command in (
            "dlq list",
            "dlq list --json",
            f"dlq show {event}",
            f"dlq show {event} --json",
            "dlq export --all --format csv",
            f"trace {event}",
            "status --json",
            f"dlq edit {event}",
        )
    ]
    shown = "".join([worker.log, *(each.out for each in results)])
    shown += (pipeline.directory / "edited").read_text()
    secrets = ("DE89-3704", "hunter2", "ada-l", "b34r3r")
    assert "[masked" in shown and [each for each in secrets if each in shown] == []
    assert results[3].json[0]["body_base64"] is None

    exact = (await pipeline.cli("dlq", "show", event, "--body")).json
    assert exact["data"] == data | {"ok": True}
    await pipeline.cli("dlq", "replay", "--all")
    assert all(each in (pipeline.directory / "paid").read_text() for each in secrets)
