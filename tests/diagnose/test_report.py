import base64
import json
import random
import string
import sys
import uuid

import pytest

import rig
from outboard import settings
from outboard.diagnose.report import quoting
from outboard.diagnose.report.masking import HIDDEN, mask
from outboard.explain.explanations import explain_files

FRAME = 'Traceback (most recent call last):\n  File "train.py", line 9, in main\n'
# In each, @ is a password that is made of words, so only its place can give it away.
NAMED = [
    "pip install --index-url https://me:@\0mirror.example/simple",
    "https://h/x?a=1&token=@&sig=@",
    "HF_TOKEN=@ AWS_SECRET_ACCESS_KEY='a @' --hf-token @ --password=@",
    '{"api_key": "@"} Authorization: Bearer abc@def',
    "Authorization: Token @",
    "headers={'x-api-key': b'@'}",
    r'{"msg": "{\"api_key\": \"@\"}"}',
    '{"secretKey": "@", "db_pass": "@"}',
    'os.environ["WANDB_API_KEY"] = "@"',
    'api_key: str = "@"',
    "password: correct horse @",
    "wandb_api_key ................ @",
    "AccountName=a;AccountKey=@;EndpointSuffix=x",
    "args=['--api-key', '@']",
    "<password>@</password>",
    """auth=('me', '@') api_keys=["@"] SecretStr('@') {'MY_SECRET_THING': '@'}""",
    "client_secret%3D@ API key provided: @ machine h login me password @",
    "api_key: >-\n  @",
    "the password '@' is wrong",
    "curl -u me:@ example.org; sshpass -p @ ssh",
    "Command '['mysql', '-p@']' returned non-zero exit status 1.",
    "-----BEGIN PGP PRIVATE KEY BLOCK-----\nerror @\n-----END PGP PRIVATE KEY BLOCK-----",
    r"/home/@/a.py /Users/@/b /glade/u/home/@/c C:\Users\@\d",
]
READABLE = [
    'File "granitemoehybrid.py", line 9, in fwd_kv2: _pickle.UnpicklingError UNet2DOutput',
    "max_tokens=512 tokenizer: gpt2 KeyError: 'loss' https://example.org/a@b /usr/lib/root",
    'RuntimeError: Missing key(s) in state_dict: "model.layers.11.self_attn.q_proj.weight"',
    "CUBLAS_STATUS_NOT_INITIALIZED in _scaled_dot_product_efficient_attention_backward",
    "Qwen2VLForConditionalGeneration from meta-llama/Llama-3.1-8B-Instruct at 0x7f3a9c2b1e40",
    "/opt/conda/lib/python3.11/site-packages/torch/lib/libc10_cuda.so: ProcessGroupNCCL.cpp:1970",
    "undefined symbol: _ZN3c104cuda9SetDeviceEi",
    "flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so",
    "torch 2.13.0+cu130, driver 580.65.06, at 2026-01-05T10:11:12.123456, forward pass: failed",
    "num_key_value_heads=8 pad_token_id=0 use_auth_token=None 18446744073709551615 bytes",
]


def keys(seed):
    draw = random.Random(seed)

    def of(alphabet, count):
        return "".join(draw.choices(alphabet, k=count))

    letters = string.ascii_letters + string.digits
    return [
        *(draw.randbytes(size).hex() for size in (10, 16, 20, 32)),
        *(of(letters, count) for count in (20, 32, 40)),
        *(encode(draw.randbytes(30)).decode() for encode in (base64.b64encode, base64.b32encode)),
        base64.urlsafe_b64encode(draw.randbytes(32)).decode(),
        of(string.ascii_lowercase, 24),
        of(string.digits, 24),
        str(uuid.UUID(int=draw.getrandbits(128))),
        "hf_" + of(string.ascii_letters, 34),
    ]


def report_of(machine, output, *arguments, **variables):
    (machine.folder / "output").write_text(output)
    command = ["sh", "-c", 'cat "$0"; exit 1', machine.folder / "output", *arguments]
    return machine.run("report", "--", *command, **variables).stdout


def test_a_report_has_the_last_failure_and_no_secret(machine, server):
    machine.has('name="Mock H100"')
    source = (
        "import os, torch, rgpu; print('Warning', os.environ['RGPU_TOKEN'], '```'); torch.ones(1, "
        "device='rgpu') + torch.ones(2)"
    )
    text = machine.run(
        "report",
        "--",
        sys.executable,
        "-c",
        source,
        "--api-key",
        "hunter2",
        XDG_CACHE_HOME=cache(machine),
        RGPU_OPSERVER=server.address,
    ).stdout
    assert all(
        words in text
        for words in (
            "mixed-devices",
            "Mock H100",
            "580.65.06",
            "messages: ",
            "CPU (test mode)",
            "## Reproducer",
            "````text",
        )
    )
    stored = (machine.folder / "outboard/last-failure.json").read_text()
    assert not any(secret in text + stored for secret in (rig.TOKEN, "hunter2"))
    assert (
        machine.run("report").stdout.partition("## Command")[2] == text.partition("## Command")[2]
    )
    assert json.loads(stored)["version"] == 1


def cache(machine):
    """A cache folder of the test's own, which has the compiled core."""
    (machine.folder / "outboard").mkdir()
    (machine.folder / "outboard/core").symlink_to(settings.cache_folder() / "core")
    return machine.folder


@pytest.mark.parametrize("form", NAMED)
def test_a_secret_is_known_by_its_place(form):
    text = form.replace("@", "opensesame").replace("\0", "@")
    masked = mask(quoting.of_line(text))
    assert "sesame" not in masked and mask(quoting.of_line(masked)) == masked


def test_keys_of_any_alphabet_are_known_with_no_name():
    drawn = [key for seed in range(200) for key in keys(seed)]
    masked = [(key, mask(f"bad request to /v1/{key}/run")) for key in drawn]
    assert all(text.startswith("bad request to /") for _, text in masked)
    halves = [(key, text) for key, text in masked if key[:12] in text or key[-12:] in text]
    assert [key for key, text in masked if key in text] == [] and len(halves) < 0.01 * len(drawn)


def test_a_key_that_is_made_of_words_is_known_by_the_scanners_rules():
    assert mask("bad " + "glpat-" + "wordsafterwordsafter") == f"bad {HIDDEN}"


@pytest.mark.parametrize("text", READABLE)
def test_masking_keeps_what_a_reader_needs(text):
    assert mask(text) == text


@pytest.mark.parametrize(
    "log", sorted((rig.ROOT / "tests/data/logs").iterdir()), ids=lambda p: p.name
)
def test_the_failure_in_a_recorded_log_stays_as_it_is(log):
    text = explain_files([log], print).text or ""
    assert HIDDEN not in mask(text)


def test_only_the_failure_is_quoted(machine):
    output = (
        "wandb:\n  entity: opensesame\nstep 1 for patient opensesame\n"
        f'{FRAME}    db = connect("opensesame", batch["labels"], "cuda")  # opensesame\n'
        "OddFault: the table is gone\n\tand so is its index\nconfig = {'site': 'opensesame'}\n"
    )
    arguments = (
        "train.py",
        "--lr",
        "3e-4",
        "--pin",
        "1234",
        "--site",
        "opensesame",
        "a.b=opensesame",
    )
    text = report_of(machine, output, *arguments, TORCH_LICENCE="opensesame", NCCL_DEBUG="INFO")
    assert "sesame" not in text + (machine.folder / "outboard/last-failure.json").read_text()
    assert f"train.py --lr 3e-4 --pin {HIDDEN} --site {HIDDEN} a.b={HIDDEN}" in text
    assert f'{FRAME}    db = connect("…", batch["labels"], "cuda")\n' in text
    assert "OddFault: the table is gone\n\tand so is its index" in text
    assert "NCCL_DEBUG=INFO" in text and "TORCH_LICENCE=" in text


@pytest.mark.parametrize("words", ["sh: 1: trian: not found", "the dataset has no rows"])
def test_a_failure_with_no_traceback_is_quoted(machine, words):
    text = report_of(machine, f"name: opensesame\n{words}\n")
    assert words in text and "sesame" not in text
