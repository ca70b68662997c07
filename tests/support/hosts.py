"""Two simulated hosts: network namespaces, joined by a wire that delays every frame.

The wire is this file, run in a third namespace, since not every kernel has netem.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from collections import deque
from typing import NamedTuple

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # which are reserved for examples
_ENDS = ("end0", "end1")
_SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING, _ETH_P_ALL = 263, 15, 23, 3
_SO_RCVBUFFORCE = 33


class Hosts(NamedTuple):
    names: list[str]
    cut: list[str]  # the command that cuts the link


def _ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def two_hosts(delay):
    """`delay` is in seconds, each way. It needs root and iproute2."""
    *names, middle = (f"device-sdk-{os.getpid()}-{part}" for part in ("a", "b", "wire"))
    with contextlib.ExitStack() as stack:
        for name in (*names, middle):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        for name, address, end in zip(names, ADDRESSES, _ENDS, strict=True):
            _ip("-n", name, "link", "add", "eth0", "type", "veth", "peer", end, "netns", middle)
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for owner, interface in ((name, "lo"), (name, "eth0"), (middle, end)):
                _ip("-n", owner, "link", "set", "dev", interface, "up")
        command = ["ip", "netns", "exec", middle, sys.executable, "-P", __file__, str(delay)]
        wire = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(wire.kill)
        assert wire.stdout.readline() == b"ready\n"
        yield Hosts(names, ["ip", "-n", middle, "link", "set", "dev", _ENDS[1], "down"])


def _tap(interface):
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    tap.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)  # frames keep their pending offloads
    tap.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 16 << 20)
    tap.bind((interface, _ETH_P_ALL))
    return tap


def _relay(delay):
    taps, frames = [_tap(end) for end in _ENDS], deque()
    print("ready", flush=True)
    while True:
        pause = max(frames[0][0] - time.monotonic(), 0) if frames else None
        with contextlib.suppress(OSError):  # the link is cut
            for tap in select.select(taps, [], [], pause)[0]:
                frames.append((time.monotonic() + delay, taps[tap is taps[0]], tap.recv(1 << 17)))
            while frames and frames[0][0] <= time.monotonic():
                _, target, frame = frames.popleft()
                target.send(frame)


if __name__ == "__main__":
    _relay(float(sys.argv[1]))
