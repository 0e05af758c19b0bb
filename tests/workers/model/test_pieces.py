"""A text that is tokenized in pieces has the ids that it has whole."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken

from batchmill_workers.model import pieces
from batchmill_workers.model.pieces import PieceCache
from batchmill_workers.profile import locate
from tests.support.queue import MODEL
from tests.workers.model.test_tokenizer import sentencepiece

WORDS = [" ", "  ", "\n", "a", "b", "ab", "e", "\u0301", "é", "_", "<", "|", ">", "[", "7"]
ODD_TOKENS = {
    "plain": [],
    "lstrip": [AddedToken("[L]", lstrip=True, normalized=False)],
    "rstrip": [AddedToken("[R]", rstrip=True, normalized=False)],
    "single word": [AddedToken("[W]", single_word=True, normalized=False)],
    "normalized": [AddedToken("[é]", normalized=True)],
    "overlapping": [AddedToken(text, normalized=False) for text in ("[x[", "[y]", "[x[y")],
}


def real():
    return tokenizers.Tokenizer.from_file(str(locate(MODEL) / "tokenizer.json"))


class Counting:
    def __init__(self, compiled):
        self.compiled, self.read = compiled, []
        self.get_added_tokens_decoder = compiled.get_added_tokens_decoder

    def encode_batch_fast(self, texts, **options):
        self.read += texts
        return self.compiled.encode_batch_fast(texts, **options)


@pytest.mark.parametrize("odd", ODD_TOKENS)
@pytest.mark.parametrize("build", [real, lambda: sentencepiece(False), lambda: sentencepiece(True)])
def test_random_texts_get_the_ids_that_they_have_whole(build, odd):
    compiled = build()
    compiled.no_truncation()
    compiled.add_tokens(ODD_TOKENS[odd])
    added = [token.content for token in compiled.get_added_tokens_decoder().values()]
    parts = [*WORDS, *added[:5], *(token.content for token in ODD_TOKENS[odd] * 3), "y]", "[x"]
    cache, rng = PieceCache(compiled), random.Random(0)
    for _ in range(1000):
        texts = ["".join(rng.choices(parts, k=rng.randrange(8))) for _ in range(2)]
        whole = [compiled.encode(text, add_special_tokens=False).ids for text in texts]
        assert cache.encode(texts) == whole, texts


def test_a_shared_system_message_is_read_once():
    cache = PieceCache(counting := Counting(real()))
    system, reply = "<|im_start|>system\nBe brief.", "<|im_end|>\n"
    for question in ("one", "two"):
        cache.encode([f"{system}{reply}<|im_start|>user\n{question}{reply}"])
    assert counting.read == [system, reply, "<|im_start|>user\none", "<|im_start|>user\ntwo"]


def test_pieces_in_use_are_kept_while_others_are_forgotten(monkeypatch):
    monkeypatch.setattr(pieces, "KEPT_CHARACTERS", 1000)
    cache = PieceCache(counting := Counting(real()))
    for number in [*range(100), 0]:
        cache.encode([f"<|im_start|>system<|im_start|>{number}"])
    assert counting.read.count("<|im_start|>system") == 1
    assert counting.read.count("<|im_start|>0") == 2


def test_a_caller_may_change_the_ids_that_it_gets():
    cache = PieceCache(real())
    cache.encode(["one"])[0].append(0)
    assert cache.encode(["one"]) == [real().encode("one").ids]
