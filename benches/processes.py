"""32 MiB through a `multiprocessing` queue, as a NumPy array and in shared memory.

    tests/python/run --python benches/processes.py

A time runs from `put` until the receiver has answered, and is the median of 35 sends. The cases
take turns, with seven sends each.
"""

import itertools
import multiprocessing
import statistics
import time

import arrow_device as ad
import numpy as np
import pyarrow as pa


def arrays(data):
    return (
        [np.asarray(data[name]) for name in data]
        if isinstance(data, ad.Batch)
        else [np.asarray(data)]
    )


def receive(inbox, outbox):
    while message := inbox.get():
        data, reads = message
        outbox.put(sum(int(it.sum()) for it in arrays(data)) if reads else None)
        del data, message


def main():
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    context.Process(target=receive, args=(inbox, outbox)).start()

    values = np.arange(4 << 20).reshape(16, -1)
    tensor = ad.share(values)
    batch = ad.share(pa.table({str(index): row for index, row in enumerate(values)}))
    cases = {
        "NumPy array": lambda: values,
        "shared tensor": lambda: tensor,
        "shared batch of 16 columns": lambda: batch,
        "share, then send": lambda: ad.share(values),
    }
    for reads in (False, True):
        print("The receiver sums the values" if reads else "The receiver only takes it")
        times, expected = {name: [] for name in cases}, values.sum() if reads else None
        for _, (name, make) in itertools.product(range(5), cases.items()):
            for _ in range(7):
                time.sleep(0.02)  # for the last message to be freed
                start = time.perf_counter()
                inbox.put((make(), reads))
                answer = outbox.get()
                times[name].append(time.perf_counter() - start)
                assert answer == expected
        medians = {name: statistics.median(it) for name, it in times.items()}
        for name, median in medians.items():
            print(f"  {name:28}{median * 1e3:8.2f} ms {medians['NumPy array'] / median:6.1f}x")
    inbox.put(None)


if __name__ == "__main__":
    main()
