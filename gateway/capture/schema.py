"""The format of a capture file: SQLite, with one row for each request.

What a release has written must open in every later one, so a change needs a new VERSION.
"""

import zlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

APPLICATION_ID = int.from_bytes(b"TGwC")
VERSION = 1
_requests, _responses = attrgetter("requests"), attrgetter("responses")

CREATE = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE requests (
    id TEXT,        -- X-Request-Id
    body_id TEXT,   -- the id in the body, if that is another
    time REAL,      -- of arrival, in seconds since 1970
    tenant TEXT,
    model TEXT,     -- that it went to
    alias TEXT,     -- the name that the caller gave, if that is another
    version TEXT,
    status INTEGER,
    code TEXT,
    error TEXT,
    ms REAL,
    triton_ms REAL,
    flags INTEGER,
    sequence TEXT,  -- for a step: its sequence_id, as JSON
    step INTEGER,   -- counts up by one for the steps that one gateway has seen
    sent REAL,      -- 0 unless it went to Triton. It orders the steps of a sequence
    requests BLOB,  -- KServe's ModelInferRequest, each after its length as 4 little-endian bytes
    responses BLOB, -- ModelInferResponse, likewise
    checksum INTEGER -- CRC-32 of those two
);
"""
# Made once a file is complete. To keep them up would rewrite most of their pages with each commit.
INDEX = """
CREATE INDEX by_id ON requests (id);
CREATE INDEX by_body_id ON requests (body_id) WHERE body_id > '';
"""


class Flag:
    """Plain numbers, since an enum is slow for what each request does."""

    BATCHED = 1  # the first axis holds items
    ONE_ITEM = 2  # and the caller left it out
    SPLITS = 4  # someone has said that its rows are separate items
    PIECES = 8  # it took several calls, each with one response
    STREAM = 16
    CUT = 32  # it ended before the last response, or the last piece
    STARTS = 64  # its sequence
    ENDS = 128


class Row(NamedTuple):
    """The columns, but for the checksum."""

    id: str
    body_id: str
    time: float
    tenant: str
    model: str
    alias: str
    version: str
    status: int
    code: str
    error: str
    ms: float
    triton_ms: float
    flags: int
    sequence: str
    step: int
    sent: float
    requests: bytes
    responses: bytes


def checksums(rows: Sequence[Row]) -> Iterator[int]:
    return map(zlib.crc32, map(_responses, rows), map(zlib.crc32, map(_requests, rows)))


def size_of(row: Row) -> int:
    """About what it takes in memory, and in a file."""
    texts = len(row.body_id) + len(row.error)
    return len(row.requests) + len(row.responses) + 4 * texts + 400
