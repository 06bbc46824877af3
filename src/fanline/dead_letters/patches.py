"""Reads a JSON patch (RFC 6902), and applies it to a body. No I/O."""

import copy
from decimal import Decimal
from typing import Any

import jsonpatch
import jsonpointer
import msgspec

from fanline.errors import FanlineError, UsageError
from fanline.text import one_line

MAX_PATCH_BYTES = 1024 * 1024
_MAX_COPIES = 8  # Each can double the document.
_PATCH_ERRORS = (
    jsonpatch.JsonPatchException,
    jsonpointer.JsonPointerException,
    ArithmeticError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)

# Decimals keep the digits of the numbers that a patch leaves alone.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def read_patch(document: bytes) -> list[dict[str, Any]]:
    example = '[{"op": "replace", "path": "/data/currency", "value": "EUR"}]'
    if len(document) > MAX_PATCH_BYTES:
        raise UsageError(f"The patch is above {MAX_PATCH_BYTES:,} bytes. Split it.")
    try:
        operations = _decode(document)
        if not isinstance(operations, list) or not all(isinstance(o, dict) for o in operations):
            raise ValueError("it is no list of operations")
        jsonpatch.JsonPatch(copy.deepcopy(operations))
        for operation in operations:
            needs = {"remove": "path", "move": "from", "copy": "from"}.get(operation["op"], "value")
            if needs not in operation:
                raise ValueError(f"`{operation['op']}` needs `{needs}`")
    except _PATCH_ERRORS as error:
        raise UsageError(
            f"That is no JSON patch: {one_line(error).rstrip('.')}. Write it like {example}."
        ) from None
    if sum(operation["op"] == "copy" for operation in operations) > _MAX_COPIES:
        raise UsageError(f"A patch may have {_MAX_COPIES} `copy` operations. Split it.")
    return operations


def apply_patch(body: bytes, operations: list[dict[str, Any]]) -> bytes | None:
    """None if the patch changes nothing."""
    try:
        document = _decode(body)
        before = _encode(document)
    except _PATCH_ERRORS:
        raise FanlineError("The body is no JSON. Edit it alone: `fanline dlq edit ID`.") from None
    # One at a time and from a copy: a value that is added becomes part of the document.
    for operation in operations:
        try:
            document = jsonpatch.apply_patch(document, [copy.deepcopy(operation)], in_place=True)
        except _PATCH_ERRORS:
            step = one_line(f"{operation['op']} {operation['path']}")
            raise FanlineError(f"The patch does not fit: `{step}` fails.") from None
    try:
        after = _encode(document)
    except RecursionError:
        raise FanlineError("The patched body is nested too deeply.") from None
    return None if after == before else after
