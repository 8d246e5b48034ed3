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
        with pytest.raises(interrupt):
            next(interrupted)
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


@pytest.mark.parametrize("source", [as_iterator, as_reader])
def test_each_batch_is_read_by_its_own_schema(source):
    lists = pa.array([[1, 2], [3, 4]])
    first = pa.record_batch({"a": [1, 2], "b": [3, 4], "l": lists})
    later = pa.record_batch({"l": lists.cast(pa.large_list(pa.int64())), "b": [3, 4], "a": [1, 2]})
    data = iter([first, later])
    if source is as_reader:
        data = pa.RecordBatchReader.from_batches(first.schema, data)
    assert values(ad.Loader(data, batch_size=2)) == [first.to_pydict()] * 2
    reader = pa.RecordBatchReader.from_batches(first.schema, [first, later])
    assert np.asarray(ad.to_matrix(reader)).tolist() == [[1, 3, 1, 2], [2, 4, 3, 4]] * 2


def test_tensors_of_another_shape_are_refused():
    batches = [pa.record_batch({"x": ad.to_arrow(np.zeros((1, *it)))}) for it in [(2, 3), (3, 2)]]
    with pytest.raises(ValueError, match=r"batch 1.*\[3, 2\].*\[2, 3\]"):
        list(ad.Loader(iter(batches), batch_size=1))
    with pytest.raises(ValueError):
        ad.to_device(pa.RecordBatchReader.from_batches(batches[0].schema, batches), "cpu")


@pytest.mark.parametrize("kind", [None, pa.list_(pa.int64())])
def test_null_rows_wait_for_the_shape_or_are_given_it(kind):
    nulls, pairs = pa.array([None, None], kind), [[1, 2], [3, 4]]
    batches = [pa.record_batch({"x": it}) for it in [nulls, nulls, pairs]]
    expected = [{"x": [[0, 0], [0, 0]]}] * 2 + [{"x": pairs}]

    def loader(window=100, **options):
        columns = {"x": ad.Output.column(fill=0, **options)}
        return ad.Loader(iter(batches), batch_size=2, window=window, columns=columns)

    assert values(loader()) == expected
    with pytest.raises(ValueError, match="`shape`"):
        values(loader(window=2))
    assert values(loader(window=2, shape=(2,), dtype="int64")) == expected


def test_a_kept_batch_holds_only_its_own_column():
    x, y = np.zeros(1000), np.zeros(1000)
    alive = [weakref.ref(it) for it in (x, y)]
    table = pa.table({"x": x, "y": y})
    batch = next(iter(ad.Loader(table, batch_size=1, columns=["y"], prefetch=0)))
    column = ad.to_device(table, "cpu")["y"]
    del x, y, table
    assert [it() is not None for it in alive] == [False, True]
    del batch, column
    assert alive[1]() is None


@pytest.mark.parametrize("dictionaries", [1, 2])
@pytest.mark.parametrize("nested", [False, True])
def test_chunks_that_share_a_dictionary_are_joined_with_one_copy_of_it(dictionaries, nested):
    words = [pa.array(np.arange(3_000_000.0) + it / 2) for it in range(dictionaries)]
    chunks = [
        pa.DictionaryArray.from_arrays([it, None], words[it % dictionaries]) for it in range(3000)
    ]
    if nested:
        chunks = [pa.ListArray.from_arrays([0, 2], it) for it in chunks]
    table = pa.table({"x": pa.chunked_array(chunks)})
    joined = pa.record_batch(ad.to_device(table, "cpu"))
    assert joined["x"].to_pylist() == table["x"].to_pylist()
    assert joined.get_total_buffer_size() < 25_000_000 * dictionaries


def test_slices_of_one_list_array_are_joined_without_the_rest_of_it():
    lists = pa.ListArray.from_arrays(np.arange(0, 40_000_001, 2000), np.zeros(40_000_000, "int8"))
    column = pa.chunked_array([lists.slice(row, 1) for row in range(len(lists))])
    assert pa.array(ad.to_device(column, "cpu")) == lists


def test_release_memory_gives_back_what_a_loader_kept(python):
    code = """
        import arrow_device as ad, numpy as np, pyarrow as pa
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
        lengths = np.random.default_rng(0).integers(1, 200, 4096) * np.repeat(range(1, 33), 128)
        offsets = np.concatenate([[0], lengths.cumsum()])
        table = pa.table({"x": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], "int8"))})
        columns = {"x": ad.Output.padded(dtype="float64")}
        loader, before = ad.Loader(table, batch_size=128, columns=columns), resident()
        batches = list(loader)
        del batches
        kept = resident() - before
        ad.release_memory()
        print(kept > 80, resident() - before < 10)
    """
    assert python(code) == "True True"


def test_a_second_thread_on_an_epoch_is_told_why():
    entered, done = threading.Event(), threading.Event()

    def batches():
        yield INTEGERS
        entered.set()
        done.wait(60)

    epoch = iter(ad.Loader(batches(), batch_size=3, prefetch=0))
    thread = threading.Thread(target=list, args=[epoch])
    thread.start()
    entered.wait(60)
    with pytest.raises(RuntimeError, match="another thread"):
        next(epoch)
    done.set()
    thread.join()
