"""Sessions and expiry on a node with flash, through the commands."""

from click.testing import CliRunner

from ctxmem.cli import main
from tests.support import eventually
from tests.tiers.support import put


def command(rig, *arguments):
    return CliRunner().invoke(main, ["session", *arguments, "--node", rig.node.address])


def in_dram(rig):
    eventually(lambda: rig["prefetch_queued_blocks"] == 0)
    return rig.at_rest()["dram_blocks"]


def test_demote_frees_dram_and_prefetch_fills_it_again(rig):
    keys = rig.start().store(10, session="s")
    rig.store(3, session="other")
    assert command(rig, "demote", "s").output == "Demoted 10 blocks.\n"
    assert in_dram(rig) == 3
    assert command(rig, "prefetch", "s").output == "Loading 10 blocks.\n"
    assert in_dram(rig) == 13
    assert rig.get(keys).all()
    assert rig["get_cold_blocks_total"] == 0


def test_a_pin_loads_a_cold_session_and_keeps_it_in_dram(rig):
    keys = rig.start().store(10, session="s")
    assert command(rig.start(), "pin", "s", "--for", "10m").output == "Pinned 10 blocks.\n"
    assert in_dram(rig) == 10
    for _ in range(3):
        rig.store(128)
    assert rig.get(keys).all()
    assert rig["get_cold_blocks_total"] == 0


def test_a_released_session_is_the_first_to_leave_flash(rig):
    older = rig.start().store(100)
    keys = rig.store(500, session="s")
    assert command(rig, "release", "s").output == "Released 500 blocks.\n"
    while not rig["cold_evicted_blocks_total"]:
        rig.store(100)
    # In this order, since a use would save the rest of the released blocks from a trim under way.
    assert rig.get(older).all()
    assert not rig.cache.exists(keys).all()


def test_a_purge_overrides_a_pin(rig):
    keys = rig.start().store(10, session="s")
    assert rig.client.session("s").pin(600)
    assert rig.purge(session="s").blocks == 10
    assert not rig.cache.exists(keys).any()
    eventually(lambda: rig["pinned_bytes"] == rig["dram_blocks"] == 0)


def test_the_commands_name_what_is_wrong(rig):
    rig.start(pin_quota="64KiB").store(10, session="s")
    for arguments, cause in [
        (["pin", "s", "--for", "1m"], "pin_quota"),
        (["pin", "s", "--for", "2d"], "at most 86,400"),
        (["pin", "s", "--for", "soon"], "not a time"),
        (["release", ""], "needs a name"),
        (["demote", "\udcff"], "UTF-8"),
        (["hint", "s", "tool"], "tool_call"),
    ]:
        done = command(rig, *arguments)
        assert done.exit_code != 0
        assert cause in done.output
    assert command(rig, "hint", "s", "person").exit_code == 0


def test_the_nodes_ttl_is_for_puts_that_give_none(rig):
    rig.start(ttl="50ms")
    lasting, brief = put(rig.cache, 2, ttl=600), put(rig.cache, 2)
    eventually(lambda: rig["expired_blocks_total"] == 2)
    assert rig.get(lasting).all()
    assert not rig.get(brief).any()
