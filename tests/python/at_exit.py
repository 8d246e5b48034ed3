"""Ends the interpreter while a loader's thread is in Python code. It needs only arrow_device.

python at_exit.py daemon|blocked|late
"""

import atexit
import sys
import threading
import time

case, epochs = sys.argv[1], []


def begin():
    epochs.append(iter(loader))
    next(epochs[-1])


if case == "late":
    atexit.register(begin)  # it runs after the package's own handler

import arrow_device as ad  # noqa: E402

batch = ad.from_matrix(ad._unpickle(1, "tensor", b"x", "uint8", (1, 1), None, False), ["x"])


def source():
    yield batch
    while True:
        time.sleep(0.001)
        if case != "blocked":
            yield batch


class SlowToEnd:
    """Gives the threads time to wake while the interpreter ends."""

    def __del__(self, sleep=time.sleep):
        sleep(0.1)


sys.modules["slow_to_end"] = SlowToEnd()
loader = ad.Loader(source, batch_size=1 if case == "blocked" else 10)
if case == "daemon":
    threading.Thread(target=lambda: [0 for _ in loader], daemon=True).start()
    time.sleep(0.1)
elif case == "blocked":
    begin()
