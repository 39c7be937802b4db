"""The coordinator's messages arrive whole and in order, however the stream is divided or cut.

Their bytes are not damaged: they are pickles, from a process that `rendezvous.py` has vouched for.
"""

import random
from itertools import accumulate

from gateway.runtime.messages import Handlers, Method, Peer, framed
from tests.support.damage import ROUNDS, in_chunks

NOTE = Method("note")


async def test_a_stream_that_is_divided_and_cut_anywhere():
    rng = random.Random(0)
    for _ in range(ROUNDS // 10):
        sent = [rng.randbytes(rng.choice([0, 1, 4, 300])) for _ in range(4)]
        frames, found = [framed(NOTE, [each]) for each in sent], []
        ends = list(accumulate(map(len, frames)))
        cut = rng.choice([rng.randrange(ends[-1]), rng.choice(ends) + rng.randint(-1, 4)])
        peer = Peer(Handlers(note=found.append))
        for chunk in in_chunks(b"".join(frames)[:cut], rng):
            peer.data_received(chunk)
        assert found == [each for each, end in zip(sent, ends, strict=True) if end <= cut]
