"""Damages files as a faulty disk, an editor or another tool might, and reads them within limits."""

import contextlib
import copy
import json
import re
import resource
import time
from pathlib import Path

ODD = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 2**31, 10**9, 2**55, 2**62 - 1, 2**64, 10**400, 0.5, -1e300),
    *(float("nan"), float("inf"), "", "x", "re:(", "\ud800", "a\0b", "../up", "x" * 5000),
    *([], [[]], [0], [-1, -1], [2**40] * 2, [1] * 70, [None], ["x"], {}, {"x": {}}),
)


def places(value, path=()):
    """The path to each value in a JSON document, and that value."""
    yield path, value
    if isinstance(value, dict | list):
        for key, one in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(one, (*path, key))


def changed(document, rng):
    """A copy in which one value is dropped, doubled, or replaced by an odd one or by another of the document's."""
    holder = [copy.deepcopy(document)]
    found = list(places(holder))[1:]
    (*way, last), old = rng.choice(found)
    parent = holder
    for key in way:
        parent = parent[key]
    if (how := rng.random()) < 0.1 and way:
        del parent[last]
    elif how < 0.2 and isinstance(parent, list):
        parent.insert(last, old)
    elif how < 0.5:
        parent[last] = copy.deepcopy(rng.choice([one for _, one in found if type(one) is type(old)]))
    else:
        parent[last] = copy.deepcopy(rng.choice(ODD))
    return holder[0]


def garbled(data, rng):
    """Bytes that are cut short, or have a stretch flipped, dropped, doubled or replaced."""
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 2, 8, 64])
    head, stretch, tail = data[:start], data[start:end], data[end:]
    flipped = bytes([stretch[0] ^ 1 << rng.randrange(8)]) + stretch[1:]
    others = flipped, flipped, b"", stretch * 2, rng.randbytes(len(stretch)), b"9" * len(stretch)
    return rng.choice([head, *(head + other + tail for other in others)])


def damaged_json(data, rng):
    return garbled(data, rng) if rng.random() < 0.2 else json.dumps(changed(json.loads(data), rng)).encode()


def damaged_safetensors(data, rng):
    """Only the header and the length: any values are valid ones."""
    end = 8 + int.from_bytes(data[:8], "little")
    if (how := rng.random()) < 0.1:
        return data[: rng.randrange(len(data))]
    if how < 0.3:
        return garbled(data[:end], rng) + data[end:]
    header = damaged_json(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


@contextlib.contextmanager
def within_limits(seconds, more_bytes=1 << 30):
    """Of processor time, and of memory beyond what the process has. Past that, an allocation fails."""
    taken = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    before, started = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    resource.setrlimit(resource.RLIMIT_AS, (taken + more_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert time.process_time() - started < seconds
