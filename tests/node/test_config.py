from pathlib import Path

import pytest

from ctxmem.node.config import Config, ConfigError, load_config
from ctxmem.node.machine import memory_limit
from ctxmem.node.ports import usual_ports


@pytest.fixture
def file(tmp_path):
    return tmp_path / "node.toml"


def test_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    config = load_config()
    assert (config.listen, config.dram, config.rdma) == (("127.0.0.1", 7420), 1 << 30, "auto")
    assert config.state == tmp_path / "ctxmem"


def test_a_file_saved_on_windows_is_read(file):
    file.write_bytes(
        b'\xef\xbb\xbflisten = "[::1]:9"\r\ndram = "64 mb"\r\nstall_timeout = 3\r\n'
        b'state = "~/kv"\r\nrdma = ["mlx5_0", "mlx5_1:1:3"]\r\n'
    )
    config = load_config(file)
    assert (config.listen, config.dram, config.stall_timeout) == (("::1", 9), 64_000_000, 3)
    assert config.state == Path.home() / "kv"
    assert config.rdma == (("mlx5_0", None, None), ("mlx5_1", 1, 3))


def test_flags_override_the_file(file):
    file.write_text('dram = "8M"\nlisten = "localhost:9"')
    config = load_config(file, dram="16M", listen=None)
    assert (config.dram, config.listen) == (16 << 20, ("localhost", 9))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('darm = "8M"', "unknown setting 'darm'; did you mean 'dram'?"),
        ('DRAM = "8M"', "did you mean 'dram'?"),
        ("max-connections = 5", "did you mean 'max_connections'?"),
        ('listen = "0.0.0.0:1"\ninsecur = true', "did you mean 'insecure'?"),
        ('[ctxmem]\ndram = "8M"', "the settings are admin, advertise, cluster"),
        ("dram = 8M", "in 'dram = 8M'"),
        ('dram = "1,5G"', "dram: '1,5G' is ambiguous"),
        ("dram = 64", "dram: 64B is below the minimum"),
        ('dram = "900P"', "dram: 900PiB does not fit"),
        ("listen = 7420", "listen: '7420' is not HOST:PORT"),
        ('listen = "::1:7420"', "[::1]:7420"),
        ("state = 3", "state: 3 is not"),
        ("control_port = 70000", "control_port: should be less than or equal to 65535"),
        ("max_blocks = 1073741825", "max_blocks: should be less"),
        ("max_connections = true", "max_connections: should be a valid integer"),
        ("stall_timeout = nan", "stall_timeout: should be"),
        ('insecure = "false"', "insecure: should be a valid boolean"),
        ("rdma = []", 'rdma: [] is not "auto"'),
        ('rdma = ["mlx5_0:x"]', "rdma: 'mlx5_0:x' is not DEVICE"),
        ('flash = "/a:1G"', "flash: '/a:1G' is not a list"),
        ('flash = ["/a"]', "flash: '/a' is not DIR:SIZE"),
        ('flash = ["/a:100"]', "flash: 100B is below the minimum of 16MiB"),
        ('flash = ["/a:1G", "/b/../a/:2G"]', "named twice"),
        ('flash = ["/a:1G,/b:1G"]', "names several drives"),
        ('flash = ["/a:1.5 TB /b:1G"]', "names several drives"),
        ('object = "/mnt/nfs"', "object: '/mnt/nfs' is not a URL"),
        ('object = "file://mnt/nfs"', "is not a URL"),
        ('object = "s3:///prefix"', "is not a URL"),
        ('object = "s3://localhost:9000/kv"', "AWS_ENDPOINT_URL"),
        ('object_size = "1M"', "object_size: 1MiB is below"),
        ("dwpd = 0", "dwpd: should be greater than 0"),
        ('compression = "gzip"', "compression: should be 'auto', 'none', 'lz4' or 'zstd'"),
        ('encryption = "off"', "encryption: should be a valid boolean"),
        ('key_file = ""', "key_file: '' is not a path"),
        ("drain_timeout = -1", "drain_timeout: should be greater"),
    ],
)
def test_a_mistake_is_one_line_naming_the_file_and_the_setting(file, text, words):
    file.write_text(text)
    with pytest.raises(ConfigError) as caught:
        load_config(file)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(str(file))
    assert words in line


def test_the_cold_tiers_settings(file, tmp_path):
    file.write_text(
        f'flash = ["{tmp_path}/a/:1.5 TB", " {tmp_path}/pci-0:1 : 16m "]\ndwpd = 3\n'
        f'object = "file://{tmp_path}/my%20nfs/"\nkey_file = "~/kv.key"\n'
    )
    config = load_config(file)
    assert config.flash == ((tmp_path / "a", 15 * 10**11), (tmp_path / "pci-0:1", 16 << 20))
    assert (config.object_directory, config.object_size) == (tmp_path / "my nfs", 1 << 40)
    assert (config.dwpd, config.key_path) == (3, Path.home() / "kv.key")
    config = load_config(file, flash=(f"{tmp_path}/b:1G",), object="s3://bucket/kv/")
    assert config.flash == ((tmp_path / "b", 1 << 30),)
    assert (config.object, config.object_directory) == ("s3://bucket/kv", None)


@pytest.mark.parametrize("url", ["s3://id:hun/ter2@bucket", "az://box/kv?sig=hunter2"])
def test_credentials_in_a_url_are_refused_and_not_shown(url):
    with pytest.raises(ConfigError, match="belong in the environment") as caught:
        load_config(object=url)
    assert "ter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"state": "/a"}, "directories of their own"),
        ({"object": "file:///a/"}, "directories of their own"),
        ({"state": "/a/state"}, "beside the data"),
        ({"object": "file:///b", "key_file": "/b/key"}, "beside the data"),
    ],
)
def test_tiers_share_no_directory_and_hold_no_key(settings, words):
    with pytest.raises(ConfigError, match=words):
        load_config(flash=["/a:1G"], **settings)


def test_a_mistake_in_a_flag_names_the_flag(file):
    file.write_text('dram = "8M"')
    with pytest.raises(ConfigError, match=r"^--dram: 'lots' is not a size"):
        load_config(file, dram="lots")


def test_an_unreadable_file_is_named(file):
    with pytest.raises(ConfigError, match=r"node\.toml: No such file"):
        load_config(file)
    file.write_text('dram = "8M"', encoding="utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_config(file)


@pytest.mark.parametrize("listen", ["0.0.0.0:7420", "[::]:7420", "192.0.2.1:1", "kv.example:1"])
def test_listening_beyond_loopback_needs_insecure(listen):
    with pytest.raises(ConfigError, match="--insecure"):
        load_config(listen=listen)
    assert load_config(listen=listen, insecure=True).insecure


@pytest.mark.parametrize(
    ("settings", "ports"),
    [
        ({}, (7421, 7422)),
        ({"listen": "127.0.0.1:0"}, (0, 0)),
        ({"listen": "127.0.0.1:65534"}, (65535, 0)),
        ({"metrics_port": 7421}, (0, 7422)),
    ],
)
def test_the_usual_ports_follow_the_listening_one(settings, ports):
    assert usual_ports(load_config(**settings)) == ports


@pytest.mark.parametrize(
    ("membership", "mount", "name", "unlimited"),
    [
        ("0::/pod/node", "", "memory.max", "max"),
        ("4:memory:/pod/node", "memory", "memory.limit_in_bytes", str(2**63 - 4096)),
    ],
)
def test_a_parent_cgroup_limits_memory(tmp_path, membership, mount, name, unlimited):
    pod = tmp_path / "sys/fs/cgroup" / mount / "pod"
    (pod / "node").mkdir(parents=True)
    (pod / "node" / name).write_text(f"{unlimited}\n")
    (pod / name).write_text("5000000\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{membership}\n")
    assert memory_limit(tmp_path) == 5_000_000


def test_every_setting_is_documented(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/configuration.md").read_text()
    assert [name for name in Config.model_fields if f"| `{name}` |" not in manual] == []
