"""`ctxmem serve --check`"""

import pytest
from click.testing import CliRunner

from ctxmem.cli import main


def check(tmp_path, text, *flags):
    file = tmp_path / "ctxmem.toml"
    file.write_text(text.replace("HERE", str(tmp_path)))
    return CliRunner().invoke(main, ["serve", "--check", "--config", str(file), *flags])


def test_settings_for_another_machine_pass_and_nothing_is_made(tmp_path):
    text = 'dram = "900TiB"\nflash = ["HERE/f:1TB"]\n[tenants.a]\ntoken_file = "HERE/a.token"'
    done = check(tmp_path, text, "--state", f"{tmp_path}/state")
    assert (done.exit_code, done.stdout) == (0, "The settings are valid.\n")
    assert "a.token is not on this machine" in done.stderr and "would not fit" in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["ctxmem.toml"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('drams = "1GiB"', "did you mean 'dram'"),
        ('listen = "0.0.0.0:7420"', "no authentication"),
        ('repair_rate = "1Gb/s"', "may mean bits"),
        ('[tls]\ncert = "HERE/empty"\nkey = "HERE/empty"', "cannot use"),
        ('[tenants.a]\ntoken_file = "HERE/empty"', "is empty"),
    ],
)
def test_a_mistake_fails(tmp_path, text, cause):
    (tmp_path / "empty").touch()
    done = check(tmp_path, text)
    assert done.exit_code == 1 and cause in done.stderr
