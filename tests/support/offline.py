"""Keeps the Python processes that a test starts off the network."""

import os

from support import ROOT

_HOOK = """
import socket, sys

def refuse(event, arguments):
    sends = event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX
    if sends or event == "socket.getaddrinfo":
        raise PermissionError("this test has no network")

sys.addaudithook(refuse)
"""


def variables(folder):
    """The environment of such a process. It can import `support`."""
    (folder / "offline").mkdir(exist_ok=True)
    (folder / "offline" / "sitecustomize.py").write_text(_HOOK)
    path = os.pathsep.join(map(str, (folder / "offline", ROOT / "tests")))
    return {"PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
