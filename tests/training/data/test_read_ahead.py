"""Reads run ahead of their use, a few at a time, and change no result."""

import itertools
import threading

import pytest

from nemo_optim.training.data.read_ahead import ReadAhead


@pytest.fixture
def reader():
    reader = ReadAhead()
    yield reader
    reader.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("read-ahead")]


def test_the_next_reads_run_unasked_and_a_later_call_takes_them(reader):
    done, third = [], threading.Event()

    def read(number):
        done.append(number)
        if number == 2:
            third.set()
        return number

    def starting_at(first):
        return reader.results((read, number) for number in itertools.count(first))

    assert next(starting_at(0)) == 0
    assert third.wait(60)
    assert done == [0, 1, 2]
    assert list(itertools.islice(starting_at(1), 3)) == [1, 2, 3]
    assert done[:4] == [0, 1, 2, 3]
    assert [next(starting_at(first)) for first in (0, 50, 0)] == [0, 50, 0]


def test_an_error_comes_in_its_turn(reader):
    results = reader.results((divmod, 6, number) for number in (3, 2, 0, 1))
    assert [next(results), next(results)] == [(2, 0), (3, 0)]
    with pytest.raises(ZeroDivisionError):
        next(results)
