"""What the targets draw their inputs with."""

import random

_LEAVES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    7,
    2**31,
    2**70,
    1.5,
    1e-7,
    "",
    "a",
    " ",
    "é🦩",
    "\0",
    "{",
    "{}",
    "text",
    "tool",
]


class Steered(random.Random):
    """Takes its choices from a fuzzer's bytes, so that a small change to those is a small change to the input."""

    def __init__(self, data):
        super().__init__()
        self._data = iter(data)

    def getrandbits(self, count):
        return int.from_bytes(bytes(next(self._data, 0) for _ in range(-(-count // 8)))) % (1 << count)

    def random(self):
        return (255 - next(self._data, 0)) / 256


def junk(rng, words=(), depth=2):
    """Any JSON value, with `words` among its strings and keys."""
    kind = rng.randrange(5) if depth else 0
    if kind < 3:
        return rng.choice([*_LEAVES, *words])
    items = [junk(rng, words, depth - 1) for _ in range(rng.randrange(3))]
    return items if kind == 3 else {rng.choice(["a", *words]): item for item in items}


def spoiled(rng, value, words=()):
    """A copy with one part, at any depth, replaced, removed or added."""
    if not isinstance(value, (dict, list)) or not value or rng.random() < 0.08:
        return junk(rng, words)
    value = value.copy()
    key = rng.choice([*value]) if isinstance(value, dict) else rng.randrange(len(value))
    match rng.randrange(8):
        case 6:
            del value[key]
        case 7 if isinstance(value, dict):
            value[rng.choice(["a", *words])] = junk(rng, words)
        case 7:
            value.insert(key, rng.choice(value))
        case _:
            value[key] = spoiled(rng, value[key], words)
    return value


def edited(rng, data, insertions):
    """Bytes with a few of them replaced, more often near the ends."""
    near = rng.randrange(min(len(data), 120) + 1)
    at = rng.choice([near, len(data) - near, rng.randrange(len(data) + 1)])
    return data[:at] + rng.choice([b"", *insertions, bytes([rng.randrange(256)])]) + data[at + rng.randrange(3) :]


def cut(rng, whole):
    pieces, start = [], 0
    while start < len(whole):
        end = start + rng.choice([1, 1, 2, 3, 7, 40])
        pieces.append(whole[start:end])
        start = end
    return pieces
