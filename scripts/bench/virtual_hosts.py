"""Hosts made of network namespaces, each with one link to a switch. It needs root and iproute2.

Run as a program, it is one end of the test of a link's rate.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from short_runs import MPIRUN

SUBNET = "10.77.0"  # exists only inside the namespaces
PORT = 5201
BURST_SECONDS = 0.006  # the shaper is refilled on timer ticks of up to 4 ms, and a smaller bucket loses tokens
QUEUE_SECONDS = 0.3


def run(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"`{' '.join(map(str, words))}` failed: {done.stderr.strip()}")
    return done.stdout


class Hosts:
    def __init__(self, count: int, folder: Path) -> None:
        self.switch = f"vit-{os.getpid()}-switch"
        self.names = {f"{SUBNET}.{number}": f"vit-{os.getpid()}-{number}" for number in range(1, count + 1)}
        self.made: list[str] = []
        # mpirun calls this in place of ssh. A host name of its own makes each namespace a host to MPI.
        self.remote_shell = folder / "remote_shell"
        cases = "".join(f"  {address}) name={name} ;;\n" for address, name in self.names.items())
        enter = 'exec ip netns exec "$name" unshare --uts sh -c "hostname $name && $*"'
        self.remote_shell.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}  *) exit 1 ;;\nesac\nshift\n{enter}\n')
        self.remote_shell.chmod(0o700)

    def create(self) -> None:
        for name in (self.switch, *self.names.values()):
            run("ip", "netns", "add", name)
            self.made.append(name)
        run("ip", "-n", self.switch, "link", "add", "br0", "up", "type", "bridge")
        for port, (address, name) in enumerate(self.names.items()):
            cable = ["type", "veth", "peer", "name", "eth0", "netns", name]
            run("ip", "-n", self.switch, "link", "add", f"to{port}", "up", "master", "br0", *cable)
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run("ip", "-n", name, "link", "set", device, "up")

    def remove(self) -> None:
        """Also ends what still runs in them, as it may after an interrupt."""
        for name in self.made:
            for process in run("ip", "netns", "pids", name).split():
                with suppress(ProcessLookupError):
                    os.kill(int(process), 9)
            run("ip", "netns", "delete", name)

    def shape(self, megabits: float | None) -> None:
        """Limits each link at both of its ends, or lifts the limit."""
        queue = ["pfifo", "limit", "20000"]
        if megabits is not None:
            rate = megabits * 1e6 / 8
            burst = max(round(rate * BURST_SECONDS), 2**14)
            queue = ["tbf", "rate", f"{megabits}mbit", "burst", str(burst), "limit", str(round(rate * QUEUE_SECONDS))]
        for port, name in enumerate(self.names.values()):
            for namespace, device in ((name, "eth0"), (self.switch, f"to{port}")):
                run("tc", "-n", namespace, "qdisc", "replace", "dev", device, "root", *queue)

    def bytes_sent(self) -> list[int]:
        """Each card's count so far, with the packets' headers."""
        cards = [run("ip", "-n", name, "-json", "-statistics", "link", "show", "eth0") for name in self.names.values()]
        return [json.loads(card)[0]["stats64"]["tx"]["bytes"] for card in cards]

    def link_rate(self) -> float:
        """The bytes a second that the slowest card sends, while every link is saturated in both directions."""
        addresses = list(self.names)
        ends = [
            subprocess.Popen(
                ["ip", "netns", "exec", self.names[own], sys.executable, __file__, addresses[place - 1]],
                stdout=subprocess.PIPE,
            )
            for place, own in enumerate(addresses)
        ]
        try:
            if not all(end.stdout is not None and end.stdout.readline() for end in ends):
                sys.exit("the hosts cannot reach one another")
            time.sleep(0.5)  # for TCP to reach its pace
            start, before = time.monotonic(), self.bytes_sent()
            time.sleep(3)
            seconds, after = time.monotonic() - start, self.bytes_sent()
        finally:
            for end in ends:
                end.kill()
                end.wait()
        return min(late - early for early, late in zip(before, after, strict=True)) / seconds

    def launcher(self) -> list[str]:
        """The words that start one rank, with one thread, on each host."""
        words = ["ip", "netns", "exec", next(iter(self.names.values())), *MPIRUN, "--host", ",".join(self.names)]
        words += ["--mca", "plm_rsh_agent", str(self.remote_shell), "--mca", "plm_rsh_no_tree_spawn", "1"]
        words += ["--mca", "btl", "self,tcp", "--mca", "mpi_yield_when_idle", "1"]  # the hosts share the cores
        return [*words, "--bind-to", "none", "-x", "OMP_NUM_THREADS=1"]


@contextmanager
def virtual_hosts(count: int) -> Iterator[Hosts]:
    if os.geteuid() != 0:
        sys.exit("making network namespaces needs root")
    with TemporaryDirectory() as folder:
        hosts = Hosts(count, Path(folder))
        try:
            hosts.create()
            yield hosts
        finally:
            hosts.remove()


def flood(neighbour: str) -> None:
    """Sends to the neighbour and discards what arrives, until it is killed. It prints a line once it has connected."""
    listener = socket.create_server(("", PORT))

    def discard() -> None:
        source = listener.accept()[0]
        with suppress(ConnectionError):
            while source.recv(2**20):
                pass

    threading.Thread(target=discard, daemon=True).start()
    deadline = time.monotonic() + 60
    while (sink := socket.socket()).connect_ex((neighbour, PORT)) != 0:
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)
    print("connected", flush=True)
    with suppress(ConnectionError):
        while True:
            sink.sendall(bytes(2**18))


if __name__ == "__main__":
    flood(sys.argv[1])
