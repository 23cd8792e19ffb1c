"""Hosts on one bridge, each a network namespace. The bridge is in the test's own namespace."""

import contextlib
import itertools
import socket
import subprocess
import threading

from tests.support import eventually

HUB = "10.77.0.1"
ETH_P_ALL, SO_RCVBUFFORCE = 3, 33


def run(*command, stdin=None):
    return subprocess.run(command, input=stdin, check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, number):
        self.ip, self.link = f"10.77.0.{number}", f"host{number}"
        # It holds the namespace, and ends with this process.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        pid = str(self._holder.pid)
        self.wrapper = ["nsenter", "--target", pid, "--net"]
        run("ip", "link", "add", self.link, "type", "veth", "peer", "name", "eth0", "netns", pid)
        run("ip", "link", "set", self.link, "master", "hub", "up")
        setup = f"link set lo up\naddress add {self.ip}/24 dev eth0\nlink set eth0 up"
        run(*self.wrapper, "ip", "-batch", "-", stdin=setup)

    @contextlib.contextmanager
    def cut_off(self, only_port=None):
        """Drops all of its packets, or those to and from one port of the others."""
        rules = {"input": "iifname eth0", "output": "oifname eth0"}
        if only_port:
            rules = {"input": f"tcp sport {only_port}", "output": f"tcp dport {only_port}"}
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {rule} drop; }}\n"
            for hook, rule in rules.items()
        )
        run(*self.wrapper, "nft", "-f", "-", stdin=f"table inet cut {{\n{''.join(chains)}}}")
        try:
            yield
        finally:
            run(*self.wrapper, "nft", "delete", "table", "inet", "cut")

    def close(self):
        self._holder.communicate()


class Network:
    def __init__(self):
        names = [name for _, name in socket.if_nameindex()]
        routes = run("ip", "route")
        assert not routes, (
            f"this needs an empty network namespace, not one with {names}: make test-hosts"
        )
        setup = "link set lo up\nlink add name hub address 02:00:00:00:00:01 type bridge\n"
        run("ip", "-batch", "-", stdin=f"{setup}address add {HUB}/24 dev hub\nlink set hub up")
        self._numbers, self._hosts = itertools.count(10), []

    def add_host(self):
        self._hosts.append(Host(next(self._numbers)))
        return self._hosts[-1]

    def close(self):
        for host in self._hosts:
            host.close()


@contextlib.contextmanager
def capture():
    """Gives a buffer that, after the block, holds every packet on every link of this namespace."""
    packets, last = bytearray(), b"the end of the capture"
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 20)
        with contextlib.suppress(PermissionError):
            tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)

        def listen():
            while last not in (packet := tap.recv(1 << 17)):
                packets.extend(packet)

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        yield packets
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            eventually(lambda: sender.sendto(last, ("127.0.0.1", 9)) and not listener.is_alive())
