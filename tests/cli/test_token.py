import pytest

from outboard import credentials
from outboard.errors import BadSetting


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.delenv("RGPU_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    credentials.token_path().parent.mkdir(parents=True)
    return credentials.token_path()


def write(path, data, mode=0o600):
    path.write_bytes(data)
    path.chmod(mode)


def test_a_token_is_made_once_and_only_its_user_can_read_it(path):
    assert credentials.find_token() == ""
    made = credentials.ensure_token()
    assert len(made) == 64 and made == credentials.ensure_token() == credentials.find_token()
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_the_variable_comes_before_the_file(path, monkeypatch):
    credentials.ensure_token()
    monkeypatch.setenv("RGPU_TOKEN", " pasted\n")
    assert credentials.find_token() == "pasted"


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_version_1_file_opens(path, start, newline):
    write(path, start + b'version = 1%stoken = "abc"%s' % (newline, newline))
    assert credentials.find_token() == "abc"


@pytest.mark.parametrize(
    ("data", "mode", "complaint"),
    [
        (b'version = 2\ntoken = "abc"', 0o600, "format version 2.*Upgrade"),
        (b'version = 1\ntoken = "abc"', 0o644, "chmod 600"),
        (b'version = 1\ntoken = ""', 0o600, "cannot be used.*Delete it"),
        (b"\xff\xfe", 0o600, "cannot be used.*Delete it"),
        (b'version = 1\ntoken = "abc"\n#' + b"x" * 5000, 0o600, "cannot be used.*Delete it"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_alone(path, data, mode, complaint):
    write(path, data, mode)
    with pytest.raises(BadSetting, match=complaint):
        credentials.ensure_token()
    assert path.read_bytes() == data
