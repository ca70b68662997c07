"""The instruction sets of custom_cpu, and those that the kernel says this CPU has."""

from pathlib import Path

#: Each one's flags in /proc/cpuinfo, beyond those of the one before it.
FLAGS = {
    "portable": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx512_vnni": {"avx512_vnni"},
    "avx512_bf16": {"avx512_bf16"},
}


def instruction_sets():
    """From the lowest to the highest."""
    words, found = set(Path("/proc/cpuinfo").read_text().split()), []
    for name, flags in FLAGS.items():
        if not flags <= words:
            break
        found.append(name)
    return found
