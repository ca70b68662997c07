"""Eight threads send good and bad requests to one model, and every answer must be its own.

python -m support.stress TARGET ANSWERS DOOR..., where a door is onnx, to_static or torch.
"""

import contextlib
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import device_sdk as sdk
import framework_core as fc

THREADS, ROWS, WIDTH = 8, 50, 64
#: Small integers, so that every device's sums are exact.
WORDS, KINDS, WEIGHT = np.random.default_rng(0).integers(-9, 10, (3, WIDTH, WIDTH)).astype("f4")
WORDS, KINDS = WORDS[:ROWS], KINDS[:ROWS]


def model(words, kinds, weight):
    """A plugin that has no matrix product gets no weight."""
    rows = words + kinds
    return rows + rows if weight is None else (rows + rows) @ weight


def onnx_door(device, weight):
    import onnx.parser
    from onnx.numpy_helper import from_array

    import framework_core.onnx

    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]>
        model (int32[n] ids, int32[n] types) => (float[n, {WIDTH}] y) {{
            w = Gather(words, ids)
            k = Gather(kinds, types)
            rows = Add(w, k)
            twice = Add(rows, rows)
            y = {"Identity(twice)" if weight is None else "MatMul(twice, weight)"}
        }}""")
    constants = {"words": WORDS, "kinds": KINDS, "weight": WEIGHT}
    graph.graph.initializer.extend(from_array(x, name) for name, x in constants.items())
    loaded = framework_core.onnx.load(graph, device=device)
    return lambda ids, types: loaded.run({"ids": ids, "types": types})["y"].numpy


def to_static_door(device, weight):
    words, kinds = (fc.asarray(x, device=device) for x in (WORDS, KINDS))
    weight = None if weight is None else fc.asarray(weight, device=device)

    @fc.to_static
    def captured(ids, types):
        return model(fc.take(words, ids, axis=0), fc.take(kinds, types, axis=0), weight)

    return lambda *lists: captured(*(fc.asarray(x, device=device) for x in lists)).numpy


def torch_door(device, weight):
    import torch

    from framework_core.bridges.torch import register

    name = register(device._plugin.name)
    words, kinds = (torch.from_numpy(x).to(name) for x in (WORDS, KINDS))
    weight = None if weight is None else torch.from_numpy(weight).to(name)

    def ask(*lists):
        ids, types = (torch.from_numpy(x).to(name) for x in lists)
        y = model(words[ids], kinds[types], weight)
        return lambda: y.cpu().numpy()

    return ask


DOORS = {"onnx": onnx_door, "to_static": to_static_door, "torch": torch_door}


class Request:
    """A bad one has an index that no other has, by which its error is known."""

    def __init__(self, number, doors, weight):
        draw = random.Random(number)
        self.door, self.weight = draw.choice(sorted(doors)), weight
        length = draw.choice((1, 2, 3, 5, 8, 13, 200))
        self.lists = np.random.default_rng(number).integers(0, ROWS, (2, length), np.int32)
        self.bad_index = 7_000_000 + number if draw.random() < 0.3 else None
        if self.bad_index:
            for row in draw.choice(([0], [1], [0, 1])):
                self.lists[row, draw.randrange(length)] = self.bad_index
        try:
            self.read, self.error = doors[self.door](*self.lists), None
        except IndexError as error:
            self.read, self.error = None, str(error)

    def verdict(self):
        try:
            answer = self.read and self.read()
        except IndexError as error:
            self.error = str(error)
        if self.error is not None:
            named = {int(index) for index in re.findall(r"\b7\d{6}\b", self.error)}
            return "refused" if self.bad_index and named <= {self.bad_index} else "blamed"
        if self.bad_index:
            return "answered a bad request"
        ids, types = self.lists
        is_right = np.array_equal(answer, model(WORDS[ids], KINDS[types], self.weight))
        return "answered" if is_right else "answered wrongly"


def stress(device, count, doors):
    """Half the threads have streams of their own. Each keeps up to four requests in flight."""
    weight = WEIGHT if ("dsdk.matmul", 1) in device._plugin.kernels else None
    doors = {name: DOORS[name](device, weight) for name in doors}

    def client(first):
        draw, waiting, verdicts = random.Random(first), [], Counter()
        numbers = range(first, count, THREADS)
        stream = device.create_stream() if first % 2 else contextlib.nullcontext()
        with stream, sdk.fallback("error"):
            for number in numbers:
                waiting.append(Request(number, doors, weight))
                while len(waiting) > (0 if number == numbers[-1] else draw.randrange(4)):
                    request = waiting.pop(draw.randrange(len(waiting)))
                    verdicts[request.door, request.verdict()] += 1
        return verdicts

    with ThreadPoolExecutor(THREADS) as threads:
        verdicts = sum(threads.map(client, range(THREADS)), Counter())
    right = {(door, verdict) for door in doors for verdict in ("answered", "refused")}
    assert verdicts.keys() == right, verdicts
    assert verdicts.total() == count
    return verdicts


if __name__ == "__main__":
    sys.setswitchinterval(1e-4)
    print(dict(stress(sdk.get_device(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
