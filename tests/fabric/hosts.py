"""Makes and changes the folders that verbs.cc takes for NICs, and a sysfs tree to place them in."""

import contextlib
import os
import uuid
from pathlib import Path


class Nic:
    def __init__(self, folder):
        self.folder, self.name = folder, folder.name

    def set(self, **settings):
        for name, value in settings.items():
            draft = self.folder / f"{name}.new"
            draft.write_text(str(value))
            draft.replace(self.folder / name)

    def reset(self):
        self.set(epoch=uuid.uuid4().hex)

    def stale_channels(self, pid):
        """Counts the completion channels from before the last reset that the process has open."""
        current, count = f"channel-{(self.folder / 'epoch').read_text()}", 0
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                path = link.readlink()
                is_channel = path.parent == self.folder and path.name.startswith("channel-")
                count += is_channel and path.name != current
        return count

    def calls(self, kind):
        """The arguments of each such call that any process has made on this NIC."""
        lines = map(str.split, Path(os.environ["FAKE_FABRIC"], "log").read_text().splitlines())
        return [
            {name: int(value) for name, value in (word.split("=") for word in words[2:])}
            for words in lines
            if words[:2] == [self.name, kind]
        ]

    def queue_pairs(self):
        count = 0
        for file in Path(os.environ["FAKE_FABRIC"], "pairs").iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += str(self.folder) in file.read_text().split()
        return count


class Host:
    def __init__(self, folder):
        self.folder, self.nics = folder, folder / "class" / "infiniband"
        self.pci_devices = folder / "bus" / "pci" / "devices"
        for each in (self.nics, self.pci_devices):
            each.mkdir(parents=True)

    def add_nic(self, address, network="one", gbps=400, device=None, **settings):
        """Names are unique, since all hosts share one log."""
        draft = self.folder / f"nic{len(list(self.nics.iterdir()))}_{uuid.uuid4().hex[:8]}"
        (draft / "ports" / "1").mkdir(parents=True)
        (draft / "ports" / "1" / "rate").write_text(f"{gbps} Gb/sec (4X NDR)\n")
        if device:
            (draft / "device").symlink_to(device)
        gid = address if ":" in address else f"::ffff:{address}"
        Nic(draft).set(**{"gid": gid, "network": network, "state": "up", "epoch": 1} | settings)
        return Nic(draft.rename(self.nics / draft.name))

    def add_pci_device(self, bridges, numa_node, vendor, kind):
        folder = self.folder / "devices" / bridges
        folder.mkdir(parents=True)
        for name, value in (("numa_node", numa_node), ("vendor", vendor), ("class", kind)):
            (folder / name).write_text(f"{value}\n")
        (self.pci_devices / folder.name).symlink_to(folder)
        return folder

    def add_eight_gpus(self):
        """Each shares a PCI switch with a NIC on a rail of its own. Returns the NICs."""
        nics = []
        for rail in range(8):
            bus, numa_node = 0x10 + 0x18 * rail, rail // 4
            switch = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0"
            ports = [f"{switch}/0000:{bus + 2:02x}:0{port}.0" for port in range(2)]
            self.add_pci_device(f"{ports[0]}/{gpu_address(rail)}", numa_node, "0x10de", "0x030200")
            card = f"{ports[1]}/0000:{bus + 4:02x}:00.0"
            card = self.add_pci_device(card, numa_node, "0x15b3", "0x020000")
            nics.append(self.add_nic(f"10.{rail}.0.5", f"rail{rail}", device=card))
        return nics


def gpu_address(number):
    return f"0000:{0x13 + 0x18 * number:02x}:00.0"
