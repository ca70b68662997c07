"""Runs MODEL on feed.npz on each DEVICE. Saves DEVICE.npy, and prints what ran where."""

import json
import sys
from collections import Counter

import numpy as np

import framework_core as fc
import framework_core.onnx
from device_sdk.profiler import profile

path, *devices = sys.argv[1:]
feed, runs = dict(np.load("feed.npz")), {}
models = {name: fc.onnx.load(path, name) for name in devices}
for name, model in models.items():
    with fc.fallback("allow"), profile(name) as profiled:
        (output,) = model.run(feed).values()
        np.save(f"{name}.npy", output.numpy())
    launches = Counter(event.name for event in profiled.events if event.kind == "launch")
    runs[name] = {"launches": launches, "fallbacks": output.device.fallback_counts()}
print(json.dumps(runs))
