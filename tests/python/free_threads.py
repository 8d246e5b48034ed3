"""Threads race for one capsule, on a Python without the GIL. `.ci/deep threads` runs this."""

import sys
import threading

import arrow_device as ad

THREADS = 2
assert not sys._is_gil_enabled()
tensor = ad._unpickle(1, "tensor", bytes(8), "int32", (2,), None, True)


class Offer:
    def __init__(self, name):
        capsules = getattr(ad.to_arrow(tensor), name)()
        setattr(self, name, lambda: capsules)


def race(make, consume, rounds=100_000):
    inputs, wins = [make() for _ in range(rounds)], [[] for _ in range(THREADS)]
    reached = [0] * THREADS

    def run(own):
        for index, data in enumerate(inputs):
            # Spinning keeps the threads much closer together than a barrier does.
            reached[own] = index
            while min(reached) < index:
                pass
            try:
                wins[own].append((index, consume(data)))
            except (ValueError, BufferError):
                continue

    threads = [threading.Thread(target=run, args=[own]) for own in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(index for own in wins for index, _ in own) == list(range(rounds))
    assert all(wins), "the threads never raced"


race(tensor.__dlpack__, ad.from_dlpack)
race(lambda: Offer("__arrow_c_array__"), ad.to_tensor)
race(lambda: Offer("__arrow_c_stream__"), ad.to_tensor)
print("each capsule was consumed once")
