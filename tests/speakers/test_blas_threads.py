from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from speakers.synthesis import RATE, speak
from threadpoolctl import ThreadpoolController

from jaxgmm.display import quiet
from jaxgmm.speakers import work

CLIP = speak("bob", 1, 10)


@pytest.fixture
def threads():
    """Reads the BLAS threads, set to 3 by a thread that ends: threadpoolctl heeds one live thread only."""
    blas = ThreadpoolController().select(user_api="blas")
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(blas.limit, limits=3).result()
    if {info["num_threads"] for info in blas.info()} != {3}:
        pytest.skip("this BLAS has no limit that threads share")
    yield lambda: {info["num_threads"] for info in blas.info()}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()


def test_the_first_thread_in_may_be_the_first_out(threads):
    entered, left = Event(), Event()

    def overlap():
        with work.one_blas_thread():
            entered.set()
            left.wait()

    with ThreadPoolExecutor(1) as pool:
        with work.one_blas_thread():
            pool.submit(overlap)
            entered.wait()
            inside = threads()
        left.set()
    assert 1 in inside and threads() == {3}


def test_threads_that_identify_leave_them_as_they_were(enrolled, threads):
    with ThreadPoolExecutor(4) as pool:
        names = {found.best for found in pool.map(lambda _: enrolled.identify(CLIP, RATE), range(24))}
    assert (names, threads()) == ({"bob"}, {3})


def test_a_loop_over_answers_has_its_own(enrolled, threads, monkeypatch):
    monkeypatch.setattr(work, "ROUND_LENGTH", 1)
    first, second = (enrolled.identify_many([CLIP] * 9, RATE) for _ in range(2))
    next(first)
    assert [threads() for _ in second] == [{3}] * 9
    del first
    assert threads() == {3}


def test_a_job_that_fails_leaves_them_as_they_were(threads):
    with pytest.raises(ZeroDivisionError):
        work.require_each(lambda number: 1 / number, [1, 0, 2], "Dividing", quiet)
    assert threads() == {3}
