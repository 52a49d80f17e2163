import pytest
from hypothesis import given
from hypothesis import strategies as st

from outboard.errors import BadSetting
from outboard.wire.address import HostPort, SocketPath, parse_address


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("127.0.0.1:9", "127.0.0.1", 9),
        (" localhost:9720\r\n", "localhost", 9720),
        ("TCP://gpu-box.example:65535/", "gpu-box.example", 65535),
        ("gpu_box", "gpu_box", 9720),
        ("[::1]:81", "::1", 81),
        ("[::1]", "::1", 9720),
        ("::1", "::1", 9720),
    ],
)
def test_addresses_are_read_as_people_type_them(text, host, port):
    assert parse_address(text, "X") == HostPort(host, port)


@pytest.mark.parametrize(
    "text",
    [
        *("", ":9720", "9720", "host:", "host:0", "host:65536", "host:12x", "host:-1", "host:٣"),
        *("a:1:2", "10.1:9", "256.0.0.1", "[host]:1", "[::1", "http://host:1", "me@host", "a b:1"),
        *("a..b", "host\x1b[2J", "h" * 400),
    ],
)
def test_a_malformed_address_names_its_source_and_the_right_form(text):
    with pytest.raises(BadSetting, match=r"RGPU_OPSERVER is .* HOST:PORT") as caught:
        parse_address(text, "RGPU_OPSERVER")
    assert str(caught.value).isprintable()


@given(st.text("a1.:[]/ -f", max_size=12))
def test_any_text_is_refused_or_reads_the_same_when_printed(text):
    try:
        address = parse_address(text, "X")
    except BadSetting:
        return
    assert parse_address(str(address), "X") == address


@pytest.mark.parametrize("text", ["unix:/tmp/a b/s", " UNIX:///tmp/a b/s "])
def test_a_socket_is_an_address(text):
    assert parse_address(text, "X") == SocketPath("/tmp/a b/s")
    with pytest.raises(BadSetting, match="at most 103 bytes"):
        parse_address(text.strip() + "s" * 100, "X")
