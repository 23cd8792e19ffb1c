"""A file that is too large, too deep or not text is refused quickly, in one line."""

import json
import os
import signal
import subprocess

import cramjam
import pytest

from tests.support import WAIT_SECONDS, run_cli, start_cli

SERVE = ("serve", "--listen", "127.0.0.1:0", "--config")


def refusal(*args, env=None):
    done = run_cli(*args, env=env)
    assert done.returncode == 1 and not done.stdout
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("Reading"))
    assert line.startswith("Error: ") and line.isprintable() and len(line) < 500
    return line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flash = " + "[" * 100_000, "nested more than 8 deep"),
        ("flash = " + "[" * 200 + "]" * 200, "nested more than 8 deep"),
        ("tls = " + "{a=" * 100_000, "nested more than 8 deep"),
        ("a." * 200_000 + "a = 1", "more than 256 dots"),
        ("[" + "a." * 200_000 + "a]", "more than 256 dots"),
        ("dram = " + "9" * 5000, "more than 64 bits"),
        ("lease = 0x" + "f" * 5000, "more than 64 bits"),
        (f'dram = "{"9" * 5000}"', "more than 4,096 characters"),
        ('"\\u001b[2J" = 1', "unknown setting"),
        ('state = "/dev/null/\\u001b[2J"\nflash = ["/dev/null/x:1G"]', r"\x1b[2J"),
    ],
    ids=lambda value: value[:12],
)
def test_settings(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    assert cause in refusal(*SERVE, tmp_path / "bad.toml")


@pytest.fixture(params=[b"", b'{"a": "'], ids=["zeros", "text first"])
def huge(request, tmp_path):
    file = tmp_path / "huge"
    file.write_bytes(request.param and request.param + b"x" * 2000)
    os.truncate(file, 5 << 30)
    return file


def test_a_huge_file_is_refused_wherever_it_is_given(huge, tmp_path):
    assert "larger than 1MiB" in refusal(*SERVE, huge)
    assert "larger than 1MiB" in refusal("rotate-key", huge)
    assert "larger than 1MiB" in refusal("status", "--tls-ca", huge)
    assert "64 KiB" in refusal("status", "--token-file", huge)
    (tmp_path / "tls.toml").write_text(f'[tls]\ncert = "{huge}"\nkey = "{huge}"')
    assert "larger than 1MiB" in refusal(*SERVE, tmp_path / "tls.toml")
    assert any(cause in refusal("plan", huge) for cause in ("not text", "at most 16MiB"))


def test_a_model_that_decompresses_without_end(tmp_path):
    (tmp_path / "config.json.zst").write_bytes(cramjam.zstd.compress(b" " * (17 << 20)))
    assert "at most 16MiB" in refusal("plan", tmp_path / "config.json.zst")


def test_a_name_from_a_model_reaches_no_terminal_as_control_characters(tmp_path):
    model = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8, "dtype": "bfloat16"}
    file = tmp_path / "config.json"
    file.write_text(json.dumps(model | dict.fromkeys(("model_type", "dtype"), "\x1b]0;x\x07\x9b")))
    done = run_cli("plan", file)
    assert done.returncode == 0 and done.stdout.replace("\n", "").isprintable()
    file.write_text(json.dumps(model | {"layer_types": ["\x1b[2J"] * 2}))
    refusal("plan", file)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_start_that_hangs(tmp_path, how):
    """Nothing ever writes to the key file, which the node reads once its arena is in place."""
    os.mkfifo(key := tmp_path / "master.key")
    flags = ("--dram", "16MiB", "--state", tmp_path, "--flash", f"{tmp_path}/../flash-{how}:16MiB")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_cli("serve", "--listen", "127.0.0.1:0", *flags, **pipes) as node, key.open("wb"):
        node.send_signal(how)
        output, log = node.communicate(timeout=WAIT_SECONDS)
    assert (node.returncode, output) == (0, "")
    assert f"stopped by {how.name} while starting" in log
