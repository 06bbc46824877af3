"""The guard is pure, so nothing here opens a connection."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from fanline.errors import UsageError
from fanline.producers.url_guard import (
    Allowlist,
    ForbiddenUrl,
    check_addresses,
    check_url,
    is_public,
)

NOTHING = Allowlist()
OWN = Allowlist.of(["Ntfy.Internal", "127.0.0.1:9000", "10.1.0.0/16", "::1"])


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "10.0.0.1", "100.64.0.1", "127.0.0.1", "169.254.0.1", "172.31.255.255"),
        *("192.0.0.8", "192.168.1.1", "198.19.0.1", "224.0.0.1", "255.255.255.255"),
        *("::", "::1", "64:ff9b::7f00:1", "2002:7f00:1::", "::ffff:100.64.0.1", "::7f00:1"),
        *("fec0::1", "fe80::1", "fd00::1", "ff02::1", "2001::1", "2001:db8::1"),
    ],
)
def test_special_addresses_are_refused(address):
    assert not is_public(ip_address(address))
    with pytest.raises(ForbiddenUrl, match="FANLINE_PUSH_ALLOW_HOSTS"):
        check_url(f"https://[{address}]/" if ":" in address else f"https://{address}/", NOTHING)
    with pytest.raises(ForbiddenUrl, match="FANLINE_PUSH_ALLOW_HOSTS"):
        check_addresses("a.test", 443, ["11.0.0.1", address], NOTHING, secure=True)


@pytest.mark.parametrize("address", ["11.0.0.1", "172.32.0.1", "223.255.255.1", "2600::1"])
def test_ordinary_addresses_are_public(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize(
    "url",
    [
        *("", "a.test/s3cret", "ftp://a.test/s3cret", "https:///s3cret", "http://a.test/s3cret"),
        *("https://me:s3cret@a.test/", "https://a.test\\@b.test/", "https://a.test/s3cret\r\nx: y"),
        *("https://a.test:0/", "https://a.test:65536/", "https://a.test:s3cret/", "https://[::1"),
        *("https://127.1/", "https://2130706433/", "https://0x7f.0.0.1/", "https://0177.0.0.1/"),
        *("https://127.0.0.1./", "https://１２７.0.0.1/", "https://[2600::1%25eth0]/"),
        *("https://localhost/", "https://a.LOCALHOST./", "https://a..test/", "https://[v1.a]/"),
        *("https://a.test/\ud800", "https://a.test/" + "é" * 400, "https://a.test/" + "a" * 2048),
    ],
    ids=lambda url: ascii(url[:40]),
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ForbiddenUrl) as refusal:
        check_url(url, NOTHING)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "spelling"),
    [
        ("HTTPS://A.Test:443", "https://a.test/"),
        (
            "https://bücher.test:8443/é%2F?q=é#part",
            "https://xn--bcher-kva.test:8443/%C3%A9%2F?q=%C3%A9",
        ),
        ("http://ntfy.internal:81/x", "http://ntfy.internal:81/x"),
        ("http://127.0.0.1:9000", "http://127.0.0.1:9000/"),
        ("http://10.1.2.3/", "http://10.1.2.3/"),
        ("http://[0::1]:80/", "http://[::1]/"),
    ],
)
def test_an_allowed_url_gets_one_spelling(url, spelling):
    assert check_url(url, OWN).url == spelling


def test_the_allowlist_allows_no_more_than_it_names():
    for url in ("http://127.0.0.1:9001/", "https://10.2.0.1/", "http://11.0.0.1/"):
        with pytest.raises(ForbiddenUrl):
            check_url(url, OWN)
    check_addresses("a.test", 80, ["10.1.0.1"], OWN, secure=False)
    check_addresses("ntfy.internal", 80, ["192.168.0.1"], OWN, secure=False)
    with pytest.raises(ForbiddenUrl, match="Use https"):
        check_addresses("a.test", 80, ["11.0.0.1"], OWN, secure=False)


@pytest.mark.parametrize("entry", ["http://a.test", "10.0.0.0/33", "a.test:x", "*", "me@a.test"])
def test_a_bad_entry_names_the_setting(entry):
    with pytest.raises(UsageError, match="FANLINE_PUSH_ALLOW_HOSTS: entry 2"):
        Allowlist.of(["a.test", entry])


@given(st.text("ab1.:/@[]%?#é。 ", max_size=12))
def test_the_client_reads_an_accepted_url_as_the_guard_did(rest):
    try:
        target = check_url(f"https://a{rest}", NOTHING)
    except ForbiddenUrl:
        return
    assert check_url(target.url, NOTHING) == target
    assert str(URL(target.url, encoded=True).origin()) == target.origin
