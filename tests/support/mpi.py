"""Runs a script on several ranks, with all their traffic on loopback."""

import os
import sys
from pathlib import Path

from support import ROOT, run

LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}


def mpiexec(ranks, script, *arguments, env=None, status=0, timeout=300, machines=1, **keywords):
    """`script` is a file's path or Python source, and may import `support`.

    With several `machines`, MPI takes each loopback address for one, and uses TCP between them.
    """
    is_file = isinstance(script, os.PathLike) or (script.endswith(".py") and "\n" not in script)
    hosts = ",".join(f"127.0.0.{number + 1}" for number in range(machines))
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    # mpiexec keeps the time itself, since only it can end its ranks.
    variables = {"PYTHONPATH": paths, "MPIEXEC_TIMEOUT": str(int(timeout))}
    return run(
        *(Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-iface", "lo"),
        *("-hosts", hosts, "-n", str(ranks), sys.executable, "-P"),
        *([script] if is_file else ["-c", script]),
        *map(str, arguments),
        env=LOOPBACK | {"OPENBLAS_NUM_THREADS": "1"} | variables | (env or {}),
        status=status,
        timeout=timeout + 30,
        **keywords,
    )
