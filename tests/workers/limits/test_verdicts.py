import pytest

from batchmill_workers.limits import NotQuick, Verdicts, quickly


def too_slow():
    raise NotQuick


def test_a_text_is_checked_once():
    verdicts = Verdicts()
    assert [verdicts.problem("a\ud800", lambda n=n: f"bad {n}") for n in (1, 2)] == ["bad 1"] * 2
    assert verdicts.problem("b", lambda: None) is None


def test_a_slow_text_gets_no_more_first_tries_until_one_row_is_through():
    verdict = Verdicts().on("a")

    def attempt(work):
        with verdict.noting_slowness():
            return work()

    for work in (too_slow, lambda: pytest.fail("it was tried again")):
        with pytest.raises(NotQuick):
            quickly(lambda work=work: attempt(work))
    assert attempt(lambda: 1) == quickly(lambda: attempt(lambda: 1)) == 1
