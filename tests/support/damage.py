"""Damages valid input, for the fuzz tests. `make fuzz` raises the number of rounds."""

import contextlib
import json
import os

from hypothesis import settings

from gateway.errors import SetupError

_ASKED = int(os.environ.get("FUZZ_ROUNDS", 0))
ROUNDS = _ASKED or 3000
SPLINTERS = [
    *(b"null", b"true", b"[]", b"{}", b"-1", b"1e999", b"NaN", b'"\\ud800"', b'"\\u0000"', b'""'),
    *(b"9" * 30, b"1.5", b"\xff", b"\0", b'"', b"\\", b"[", b"]", b",", b"\r\n", b"(", b"'O'"),
    b"[" + b"0," * 600 + b"0]",
]


def examples(usual):
    """For a property test. Hypothesis is much slower than `damage`."""
    return settings(max_examples=max(usual, _ASKED // 20))


def refusals(read, inputs, refusal=SetupError, secret=None):
    """The share of the inputs that are refused. Any other exception fails the test."""
    refused = []
    for each in inputs:
        try:
            read(each)
            refused.append(False)
        except refusal as error:
            assert not secret or secret not in str(error), each
            refused.append(True)
        except BaseException as error:  # a panic in Rust is no Exception
            error.add_note(f"the input: {each!r:.2000}")
            raise
    return sum(refused) / len(refused)


def rewrite(path, content):
    """Far quicker than to truncate it, which makes some file systems write to the disk."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def in_chunks(whole, rng):
    at, longest = 0, rng.choice([1, 5, 50])
    while at < len(whole):
        yield whole[at : (at := at + rng.randint(1, longest))]


def damage(body, rng, splinters=SPLINTERS):
    with contextlib.suppress(ValueError, LookupError, TypeError):  # it is not JSON
        if rng.random() < 0.5:
            text, newline, rest = body.partition(b"\n")
            return swap_a_value(json.loads(text), rng, splinters) + newline + rest
    return splice(body, rng, splinters)


def splice(data, rng, splinters):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        splinter = rng.choice([b"", rng.randbytes(1), rng.choice(splinters)])
        data = data[:at] + splinter + data[at + rng.choice([0, 1, len(splinter), 8]) :]
    return data


def swap_a_value(document, rng, splinters=SPLINTERS):
    node = document
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.3:
            node[key] = "HERE"
            return json.dumps(document).encode().replace(b'"HERE"', rng.choice(splinters))
        node = node[key]
