import contextlib
import gc
import itertools
import time

import pytest

from batchmill_workers.limits import Budget, NotQuick, OverBudget, in_a_hurry, quickly


def spin():
    for _ in itertools.count():
        with contextlib.suppress(Exception):  # as templates and parsers do
            sum(range(100))


def test_endless_work_is_stopped_and_its_budget_is_then_spent():
    budget = Budget(0.01)
    with pytest.raises(OverBudget, match="takes too long"):
        budget.run(spin)
    with pytest.raises(OverBudget):
        budget.run(lambda: pytest.fail("it ran"))
    assert Budget(60).run(lambda: 7) == 7


def test_work_that_swallows_an_interrupt_gets_another():
    def stubborn():
        with contextlib.suppress(BaseException):
            spin()
        spin()

    with pytest.raises(OverBudget):
        Budget(0.01).run(stubborn)


def test_waiting_for_the_cpu_costs_nothing():
    assert Budget(0.1).run(lambda: time.sleep(0.3) or "done") == "done"


def test_a_first_try_is_put_off_and_not_refused():
    with pytest.raises(NotQuick):
        quickly(lambda: Budget(3600).run(spin))
    assert (quickly(in_a_hurry), in_a_hurry()) == (True, False)


def test_a_steps_usual_time_does_not_make_its_row_slow():
    def spend(usual):
        budget = Budget(60, usual)
        budget.charge(1)
        return budget.allowance()

    assert quickly(lambda: spend(2)) == pytest.approx(1.2)
    with pytest.raises(NotQuick):
        quickly(lambda: spend(0))


def test_collecting_garbage_costs_nothing():
    class Garbage:
        def __del__(self):
            until = time.thread_time() + 0.5
            while time.thread_time() < until:
                pass
            collected.append(True)

    def collect():
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect()

    collected, budget = [], Budget(0.2)
    budget.run(collect)
    assert budget.run(lambda: collected) == [True]
