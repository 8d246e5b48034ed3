"""Data that arrives in pieces: iterators and readers whose batches differ, fail or refer back."""

import gc
import threading
import weakref

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest

INTEGERS = pa.record_batch({"a": [1, 2]})


def as_iterator(batches):
    return iter(batches)


def as_reader(batches):
    return pa.RecordBatchReader.from_batches(INTEGERS.schema, batches)


def values(loader):
    return [{name: np.asarray(it).tolist() for name, it in batch.items()} for batch in loader]


@pytest.mark.parametrize("source", [as_iterator, as_reader])
@pytest.mark.parametrize("later", [np.array([1.5, 2]), np.zeros(20_000_000, "int8")])
def test_a_batch_of_another_type_is_an_error_at_that_batch(source, later):
    batches = [INTEGERS, pa.record_batch({"a": later})]
    epoch = iter(ad.Loader(source(batches), batch_size=2))
    assert values([next(epoch)]) == [{"a": [1, 2]}]
    with pytest.raises(ValueError, match='column "a"'):
        next(epoch)
    for call in [ad.to_tensor, ad.to_matrix, lambda data: ad.to_device(data, "cpu")]:
        with pytest.raises(ValueError):
            call(as_reader(batches))


@pytest.mark.parametrize("source", [as_iterator, as_reader])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_sources_exception_is_the_cause_and_an_interrupt_is_itself(source, prefetch):
    def epoch(error, **options):
        def batches():
            yield INTEGERS
            raise error

        return iter(ad.Loader(source(batches()), batch_size=1, prefetch=prefetch, **options))

    original = FileNotFoundError("part-7")
    with pytest.raises(ValueError, match="part-7") as caught:
        list(epoch(original))
    assert caught.value.__cause__ is original
    for interrupt in [KeyboardInterrupt, SystemExit]:
        # It does not wait for the rows of the window before it.
        interrupted = epoch(interrupt, shuffle=True)
        pytest.raises(interrupt, next, interrupted)
        assert list(interrupted) == []


@pytest.mark.parametrize("convert", [None, np.from_dlpack])
def test_an_epoch_whose_source_refers_to_its_holder_is_collected(convert):
    closed = threading.Event()

    class Trainer:
        def open(self):
            try:
                while True:
                    yield INTEGERS
            finally:
                closed.set()

    trainer = Trainer()
    trainer.batches = iter(ad.Loader(trainer.open, batch_size=2, convert=convert))
    next(trainer.batches)
    alive = weakref.ref(trainer)
    del trainer
    # While the thread is inside the generator, that is rightly kept.
    for _ in range(600):
        gc.collect()
        if closed.wait(0.1):
            break
    gc.collect()
    assert closed.is_set() and alive() is None
