from msgspec.structs import replace

from batchmill.store import HASH_BYTES, STEP_IDENTITY, BlockIndex, Origin, Segment
from batchmill.store.packed import pack
from batchmill.submit import KnownCalls

NOW, REQUEST = STEP_IDENTITY, b"r" * HASH_BYTES


async def known_of(*segments):
    """Each is an identity, the samples that it has of the request, and whether they are fixed."""

    class Reader:
        async def read(self, segment, part):
            _, samples, fixed = segments[int(segment)]
            keys = [REQUEST + sample.to_bytes(8) for sample in samples]
            return pack([BlockIndex(keys, bytes([fixed] * len(keys)), 1)])

    known = KnownCalls()
    listed = [Segment(str(n), Origin(its[0]), {}, 1) for n, its in enumerate(segments)]
    await known.load(Reader(), listed, NOW)
    return known


async def test_another_rows_answer_that_was_parsed_again_is_taken_in_its_new_form():
    known = await known_of((NOW, [5], True), (replace(NOW, parser="old"), [5, 6], True))
    hit = known.find(REQUEST + (9).to_bytes(8), of_any_row=True)
    assert (hit.key, hit.block.stale) == (REQUEST + (5).to_bytes(8), None)


async def test_a_miss_does_not_read_the_samples_that_other_rows_have_of_its_request():
    known, steps = await known_of((NOW, range(4000), False)), []
    known._database.set_progress_handler(lambda: steps.append(1), 1000)
    assert (known.find(REQUEST + (5000).to_bytes(8), of_any_row=True), steps) == (None, [])
