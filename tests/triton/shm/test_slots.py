from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gateway.triton.shm.slots import ALIGNMENT, Allocator, aligned

SIZE = 4000


class Slots(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.allocator = Allocator(SIZE)
        self.live = {}

    def gaps(self):
        edges = [0, *(e for o in sorted(self.live) for e in (o, o + self.live[o])), SIZE]
        return [end - start for start, end in zip(edges[::2], edges[1::2], strict=True)]

    @rule(size=st.integers(1, SIZE // 3))
    def take(self, size):
        offset = self.allocator.take(size)
        if offset is None:
            assert max(self.gaps()) < aligned(size)
        else:
            assert offset % ALIGNMENT == 0 and offset not in self.live
            self.live[offset] = aligned(size)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def free(self, data):
        offset = data.draw(st.sampled_from(sorted(self.live)))
        self.allocator.free(offset)
        del self.live[offset]

    @invariant()
    def live_slots_never_overlap(self):
        assert min(self.gaps()) >= 0
        assert self.allocator.used == sum(self.live.values())

    def teardown(self):
        for offset in self.live:
            self.allocator.free(offset)
        assert self.allocator.take(SIZE // ALIGNMENT * ALIGNMENT) == 0


TestSlots = Slots.TestCase
