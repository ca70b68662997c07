"""Writes random Python programs whose function reads and changes state, for tests of `to_static`.

It defines `f(x)`, `meddlers`, which change its state from outside, and `observe()`. Each of
its parts keeps a number in some holder, reaches it by some route, and does something with it.
"""

import random
import textwrap
from typing import NamedTuple

PRELUDE = """
import argparse, array, collections, contextlib, contextvars, ctypes, dataclasses, enum, functools
import io, itertools, logging, operator, os, queue, random, sys, threading, types, weakref
import numpy as np
import framework_core as fc
from framework_core import nn
from framework_core.graph import per_call
class Box:
    def __init__(self, v): self.v = v
"""


class Holder(NamedTuple):
    """`@` stands for a name of the part's own, and `$` for the new value."""

    setup: str
    get: str
    put: str = ""  # by default, an assignment to `get`
    replays: bool = True  # a function that only reads it can be proven


HOLDERS = {
    "global": Holder("@ = 1.0", "@", "global @; @ = $"),
    "globals": Holder("@ = 1.0", "globals()['@']", replays=False),
    "eval": Holder("@ = 1.0", "eval('@')", "globals()['@'] = $", False),
    "cell": Holder(
        "def make@(v):\n    def put(new):\n        nonlocal v\n        v = new\n"
        "    return lambda: v, put\nget@, put@ = make@(1.0)",
        "get@()",
        "put@($)",
    ),
    "attribute": Holder("@ = Box(1.0)", "@.v"),
    "replaced object": Holder("@ = Box(Box(1.0))", "@.v.v", "@.v = Box($)"),
    "object in a list": Holder("@ = [Box(0.0), Box(1.0)]", "@[-1].v"),
    "key of a dict": Holder("@ = {Box(1.0): 0}", "next(iter(@)).v"),
    "class attribute": Holder("class @: v = 1.0", "@.v"),
    "through an instance": Holder("class K@: v = 1.0\n@ = K@()", "@.v", "K@.v = $"),
    "through a new instance": Holder("class @: v = 1.0", "@().v", "@.v = $"),
    "through type": Holder("class K@: v = 1.0\n@ = K@()", "type(@).v"),
    "shadowed": Holder("class K@: v = 1.0\n@ = [K@()]", "@[0].v"),
    "inherited": Holder("class B@: v = 1.0\nclass K@(B@): pass\n@ = K@()", "@.v", "K@.v = $"),
    "metaclass": Holder("class M@(type): v = 1.0\nclass @(metaclass=M@): pass", "@.v", "M@.v = $"),
    "changed class": Holder(
        "class K@: v = 1.0\n@ = K@()", "@.v", "@.__class__ = type('K', (), {'v': $})"
    ),
    "patched method": Holder(
        "class K@:\n    def v(self): return 1.0\n@ = K@()", "@.v()", "K@.v = lambda self, v=$: v"
    ),
    "super": Holder(
        "class B@(Box):\n    def get(self): return self.v\n"
        "class K@(B@):\n    def get(self): return super().get()\n@ = K@(1.0)",
        "@.get()",
        "@.v = $",
    ),
    "optional": Holder("@ = Box(0)", "getattr(@, 'w', 1.0)", "@.w = $"),
    "hasattr": Holder("@ = [Box(0)]", "(@[0].w if hasattr(@[0], 'w') else 1.0)", "@[0].w = $"),
    "computed name": Holder("@ = Box(1.0)", "getattr(@, 'V'.lower())", "setattr(@, 'v', $)"),
    "vars": Holder("@ = Box(1.0)", "vars(@)['v']", replays=False),
    "dunder dict": Holder("@ = Box(1.0)", "@.__dict__['v']", replays=False),
    "attrgetter": Holder("@ = Box(1.0)", "operator.attrgetter('v')(@)", "@.v = $", False),
    "format": Holder("@ = Box(1.0)", "float('{0.v}'.format(@))", "@.v = $", False),
    "slots": Holder("class K@: __slots__ = ('v',)\n@ = K@(); @.v = 1.0", "@.v"),
    "property": Holder(
        "class K@(Box):\n    w = property(lambda s: s.v, Box.__init__)\n@ = K@(1.0)",
        "@.w",
    ),
    "descriptor": Holder(
        "class D@(Box):\n    def __get__(self, x, k): return self.v\n"
        "    def __set__(self, x, v): self.v = v\nclass K@: w = D@(1.0)\n@ = K@()",
        "@.w",
    ),
    "getattr hook": Holder(
        "class K@(dict):\n    def __getattr__(self, k): return self[k]\n@ = K@(w=1.0)",
        "@.w",
        "@['w'] = $",
    ),
    "operator": Holder(
        "class K@(Box):\n    def __float__(self): return self.v\n@ = K@(1.0)", "float(@)", "@.v = $"
    ),
    "dataclass": Holder("@ = dataclasses.make_dataclass('K', ['v'])(1.0)", "@.v"),
    "namespace": Holder("@ = types.SimpleNamespace(v=1.0)", "@.v"),
    "compared namespace": Holder(
        "@ = types.SimpleNamespace(v=1.0)",
        "(1.0 + (@ == types.SimpleNamespace(v=3.0)))",
        "@.v = $",
    ),
    "namespace within a compared one": Holder(
        "N@ = types.SimpleNamespace\n@ = N@(a=N@(_v=1.0))",
        "(1.0 + [N@(a=N@(_v=3.0))].count(@))",
        "@.a._v = $",
    ),
    "shown namespace": Holder(
        "class K@(types.SimpleNamespace): pass\n@ = K@(v=1.0)",
        "float(f'{@}'.partition('=')[2][:-1])",
        "@.v = $",
    ),
    "function's name": Holder(
        "def @(): pass\n@.__name__ = '1.0'", "float(@.__name__)", "@.__name__ = str($)"
    ),
    "class's name": Holder(
        "@ = type('1.0', (), {})()", "float(type(@).__qualname__)", "type(@).__qualname__ = str($)"
    ),
    "function attribute": Holder("def @(): pass\n@.v = 1.0", "@.v"),
    "default": Holder("def @(v=1.0): return v", "@()", "@.__defaults__ = ($,)"),
    "mutable default": Holder("def @(v=[1.0]): return v", "@()[0]"),
    "module": Holder("@ = types.ModuleType('@'); @.v = 1.0", "@.v"),
    "module in a list": Holder("@ = [types.ModuleType('@')]; @[0].v = 1.0", "@[0].v"),
    "another module's global": Holder(
        "@ = types.ModuleType('@'); exec('v = 1.0\\ndef get(): return v', vars(@))",
        "@.get()",
        "@.v = $",
    ),
    "layer": Holder("@ = nn.Sequential(nn.Softmax()); @[0].v = 1.0", "@[0].v"),
    "list": Holder("@ = [1.0]", "@[-1]", "@.append($)"),
    "long list": Holder("@ = [1.0] * 20_000", "@[9_999]", replays=False),
    "bound method": Holder("d@ = {0: 1.0}; @ = d@.get", "@(0)", "d@[0] = $"),
    "nested": Holder("@ = ({'k': [1.0]},)", "@[0]['k'][0]"),
    "view of a dict": Holder("d@ = {0: 1.0}; @ = d@.values()", "sum(@)", "d@[0] = $", False),
    "set": Holder("@ = {1.0}", "max(@)", "new = $; @.clear(); @.add(new)"),
    "deque": Holder("@ = collections.deque([1.0], 2)", "@[-1]", "@.append($)"),
    "defaultdict": Holder("@ = collections.defaultdict(float, k=1.0)", "@['k']"),
    "counter": Holder("@ = collections.Counter(k=1.0)", "@['k']"),
    "partial": Holder("@ = functools.partial(lambda v: v, v=1.0)", "@()", "@.keywords['v'] = $"),
    "array": Holder("@ = np.ones(3000)", "float(@[2999])", "@[2999] = $"),
    "large array": Holder("@ = np.ones(200_000)", "float(@[-1])", "@[-1] = $", False),
    "view of an array": Holder("a@ = np.ones(4); @ = a@[::2]", "float(@.sum()) - 1", "a@[2] = $"),
    "object array": Holder("@ = np.array([Box(1.0)])", "@[0].v", replays=False),
    "stdlib array": Holder("@ = array.array('d', [1])", "@[0]", replays=False),
    "ctypes": Holder("@ = ctypes.c_double(1)", "@.value", replays=False),
    "weak reference": Holder("b@ = Box(1.0); @ = weakref.ref(b@)", "@().v", replays=False),
    "weak proxy": Holder("b@ = Box(1.0); @ = weakref.proxy(b@)", "@.v", replays=False),
    "thread local": Holder("@ = threading.local(); @.v = 1.0", "@.v", replays=False),
    "context variable": Holder(
        "@ = contextvars.ContextVar('v', default=1.0)", "@.get()", "@.set($)", False
    ),
    "environment": Holder(
        "os.environ['STATE_@'] = '1'",
        "float(os.getenv('STATE_@'))",
        "os.environ['STATE_@'] = str($)",
        False,
    ),
    "file": Holder(
        "@ = io.StringIO('1')",
        "float(@.getvalue().split()[-1])",
        "@.seek(0, 2); print('', $, file=@)",
        False,
    ),
    "logger": Holder(
        "@ = logging.Logger('@', 1)", "float(@.getEffectiveLevel())", "@.setLevel(int($))", False
    ),
}

#: Expressions that give another value each time: what they need, and themselves.
SOURCES = {
    "iterator": ("@ = iter(range(999))", "next(@)"),
    "count": ("@ = itertools.count()", "next(@)"),
    "cycle": ("@ = itertools.cycle([1, 1, 2]).__next__", "@()"),
    "generator": ("@ = (n // 3 for n in range(999))", "next(@)"),
    "pop": ("@ = list(range(99))", "@.pop()"),
    "rotation": ("@ = collections.deque([1, 1, 1, 2])", "(@.rotate() or @[0])"),
    "queue": ("@ = queue.SimpleQueue(); [@.put(n) for n in range(99)]", "@.get_nowait()"),
    "random": ("random.seed(1)", "random.randrange(9)"),
    "own random": ("@ = random.Random(2)", "@.randrange(9)"),
    "numpy random": ("np.random.seed(3)", "int(np.random.randint(9))"),
    "numpy generator": ("@ = np.random.default_rng(4)", "int(@.integers(9))"),
    "ufunc out": ("@ = np.zeros(1)", "float(np.add(@, 1, out=@)[0])"),
    "generator of ours": ("@ = fc.random.Generator(5)", "(@.bits(1), @.counter)[1]"),
    "per_call": ("@ = itertools.count()", "per_call(int, next, @)"),
}

#: How `f` gets to the function `step@(x)`: what that needs, and the call.
ROUTES = {
    "call": ("", "step@(x)"),
    "lambda": ("", "(lambda y: step@(y))(x)"),
    "comprehension": ("", "[g(x) for g in (step@,)][0]"),
    "map": ("", "next(map(step@, [x]))"),
    "partial": ("r@ = functools.partial(step@)", "r@(x)"),
    "table": ("r@ = {'a': [step@]}", "r@['a'][0](x)"),
    "hooks": ("r@ = Box([step@])", "functools.reduce(lambda y, g: g(y), r@.v, x)"),
    "module": (
        "class R@(nn.Module):\n    def forward(self, x): return step@(x)\nr@ = R@()",
        "r@(x)",
    ),
    "sequential": ("r@ = nn.Sequential(nn.ReLU(), step@)", "r@(x)"),
    "static method": ("class R@: go = staticmethod(step@)", "R@().go(x)"),
    "class method": ("class R@: go = classmethod(lambda k, x: step@(x))", "R@.go(x)"),
    "operator": ("class R@:\n    def __rshift__(self, x): return step@(x)\nr@ = R@()", "r@ >> x"),
    "generator": ("def r@(x): yield step@(x)", "next(r@(x))"),
    "no_grad": ("r@ = fc.no_grad()(step@)", "r@(x)"),
    "captured": ("r@ = capture(step@)", "r@(x)"),
    "context": (
        "c@ = contextlib.contextmanager(lambda x: (yield step@(x)))\n"
        "def r@(x):\n    with c@(x) as y: return y",
        "r@(x)",
    ),
    "handler": ("def r@(x):\n    try: {}[0]\n    except KeyError: return step@(x)", "r@(x)"),
}

#: The body of `step@(x)`, in which `get` reads the holder and `put(...)` is a line that writes it.
USES = {
    "scales": "return x * get",
    "branches": "if get > 2:\n    return x + 1\nreturn x * 2",
    "loops": "for _ in range(int(get) % 3):\n    x = x + 1\nreturn x",
    "uploads": "return x + fc.asarray([get, 0.5], dtype=x.dtype)",
    "indexes": "return x + x[int(get) % 2]",
    "counts": "put(get + 1)\nreturn x * get",
    "only counts": "put(get + 1)\nreturn x",
    "clears": "if get:\n    put(0.0)\n    return x * 3\nreturn x",
    "resets": "put(1.0)\nreturn x + 1",
    "saturates": "put(min(get + 1, 3.0))\nreturn x + get",
    "borrows": "old = get\nput(5.0)\nx = x * get\nput(old)\nreturn x + old",
}
READING = ("scales", "branches", "loops", "uploads", "indexes")


def _body(text, holder):
    """Globals are declared first, as Python wants."""
    put = holder.put or f"{holder.get} = $"
    declaration = "global @\n" if put.startswith("global @; ") else ""
    lines = []
    for line in text.replace("get", holder.get).splitlines():
        indent, is_put, value = line.partition("put(")
        put_line = put.removeprefix("global @; ").replace("$", f"({value}")
        lines.append(indent + put_line if is_put else line)
    return textwrap.indent(declaration + "\n".join(lines), "    ")


def part(holder, use, route):
    """`holder` may be a source, which only a reading `use` suits."""
    if holder in HOLDERS:
        kept = HOLDERS[holder]
        rest = f"def meddle@(n):\n{_body('put(n)', kept)}\ndef observe@(): return {kept.get}"
    else:
        kept = Holder(*SOURCES[holder])
        rest = f"def meddle@(n): {kept.get}\ndef observe@(): return {kept.get}"
    setup, call = ROUTES[route]
    step = f"def step@(x):\n{_body(USES[use], kept)}"
    return f"{kept.setup}\n{step}\n{rest}\n{setup}\n", call


def program(choices):
    """The text of a program with a part for each holder, use and route."""
    text, calls, names = PRELUDE, "", [f"_s{i}" for i in range(len(choices))]
    for name, choice in zip(names, choices, strict=True):
        definitions, call = part(*choice)
        text += definitions.replace("@", name)
        calls += f"    x = {call.replace('@', name)}\n"
    return (
        f"{text}def f(x):\n{calls}    return x\n"
        f"meddlers = [{', '.join(f'meddle{name}' for name in names)}]\n"
        f"def observe(): return [{', '.join(f'observe{name}()' for name in names)}]\n"
    )


def choose(seed):
    """Parts, and what happens before each call: nothing, or a part's holder gets a value."""
    rng, choices = random.Random(seed), []
    for _ in range(rng.choice((1, 1, 2, 3))):
        if rng.random() < 0.15:
            holder = rng.choice(list(SOURCES))
            use = "scales" if holder == "per_call" else rng.choice(READING)
        else:
            holder, use = rng.choice(list(HOLDERS)), rng.choice(list(USES))
        choices.append((holder, use, rng.choice(list(ROUTES))))
    events = [
        (rng.randrange(len(choices)), float(rng.randrange(5))) if rng.random() < 0.35 else None
        for _ in range(10)
    ]
    return choices, events
