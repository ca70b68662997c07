"""Changes that keep a file's outer structure sound, so that they reach the checks behind it."""

import copy
import io
import re
import zipfile

from support.fuzzing import EDGES, damaged

JUNK = (None, True, 0.5, float("nan"), 10**400, "", "x", "\0", "\ud800", [], {}, [[]], [1] * 99)
_PUNCTUATION = (*"()[]{},.=-?:;|\"'\\#~ \n\t", "...", "->")
_ODD_LITERALS = ("\0", "\udcff", "\u00b2", "\u0663", "\ufeff", "inf", "nan", "None", "True")
_ODD_NUMBERS = ("1e999", "0.5", "1j", "9" * 400, "9" * 5000, "0x" + "f" * 4000, *map(str, EDGES))
_ODD_WORDS = _PUNCTUATION + _ODD_LITERALS + _ODD_NUMBERS


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def spoil(tree, rng):
    """Changes a JSON document in place: a value goes, or becomes an edge, junk or another value."""
    places = list(_places(tree))
    parent, key = rng.choice(places)
    alike = [p[k] for p, k in places if type(p[k]) is type(parent[key]) and k == key]
    match rng.randrange(5):
        case 0:
            del parent[key]
        case 1:
            parent[key] = rng.choice(JUNK)
        case 2 | 3 if type(parent[key]) is int:
            parent[key] = rng.choice((*EDGES, parent[key] + 1, parent[key] - 1))
        case _:
            parent[key] = copy.deepcopy(rng.choice(alike))


def reworded(text, rng, vocabulary=()):
    """With up to three words dropped, replaced, added or repeated many times."""
    words = re.findall(r"\w+|\s+|.", text, re.DOTALL) or [""]
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        at, other = rng.randrange(len(words)), rng.choice(rng.choice((words, _ODD_WORDS)))
        match rng.randrange(8):
            case 0:
                words[at] = ""
            case 1:
                words[at] += other
            case 2:
                run = "".join(words[at : at + rng.randint(1, 3)])[:40]
                words[at] = run * rng.choice((2, 70, 1100, 30_000)) + words[at]
            case 3 | 4 | 5 if like := [i for i, word in enumerate(words) if word.isdecimal()]:
                words[rng.choice(like)] = rng.choice(_ODD_NUMBERS)
            case 6 if vocabulary and (like := [i for i, w in enumerate(words) if w in vocabulary]):
                words[rng.choice(like)] = rng.choice(vocabulary)
            case _:
                words[at] = other
    return "".join(words)


def encoded(text):
    return text.encode(errors="surrogateescape")


def zipped(members, rng):
    """An archive, which is itself damaged now and then."""
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) * 8 + (zipfile.ZIP_BZIP2,)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", rng.choice(methods)) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, archive.compression)
    return damaged(buffer.getvalue(), rng) if rng.random() < 0.3 else buffer.getvalue()
