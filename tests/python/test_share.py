"""Shared memory between real processes."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
from decimal import Decimal
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pytest
from arrow_device import _native

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
METHODS = ["fork", "spawn", "forkserver"]


def send(data):
    """What a receiver gets, in this process."""
    return pickle.loads(ForkingPickler.dumps(data))


def file_of(address):
    """The shared file and the offset in it that an address maps, if any."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *name = line.split()
        start, end = (int(it, 16) for it in span.split("-"))
        if start <= address < end and "memfd:arrow-device" in "".join(name):
            return inode, int(offset, 16) + address - start
    return None


def place(tensor):
    return file_of(tensor.numpy().ctypes.data)


def columns():
    rows = 40
    numbers = pa.array([None if row % 7 == 3 else row for row in range(rows)])
    text = pa.array([None if row % 5 == 1 else "é" * (row % 11) for row in range(rows)])
    lists = [None if row % 6 == 2 else [row] * (row % 3) for row in range(rows)]
    ids, slots = pa.array([0, 1] * (rows // 2), pa.int8()), pa.array(range(rows), pa.int32())
    return {
        "numbers": numbers,
        "bools": pa.array([row % 3 == 0 for row in range(rows)]),
        "nothing": pa.nulls(rows),
        "text": text,
        "large": text.cast(pa.large_string()),
        "views": text.cast(pa.string_view()),
        "bytes": pa.array([b"abc"] * rows, pa.binary(3)),
        "decimals": pa.array([Decimal(row) for row in range(rows)]),
        "keys": text.dictionary_encode(),
        "lists": pa.array(lists),
        "list_views": pa.array(lists, pa.list_view(pa.int8())),
        "nested": pa.array([[["a", None], []]] * rows),
        "maps": pa.array([[("a", 1)]] * rows, pa.map_(pa.string(), pa.int8())),
        "structs": pa.StructArray.from_arrays([numbers, text], ["a", "b"], mask=text.is_null()),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((rows, 2, 3))),
        "sparse": pa.UnionArray.from_sparse(ids, [numbers, text]),
        "dense": pa.UnionArray.from_dense(ids, slots, [numbers, text]),
        "runs": pa.RunEndEncodedArray.from_arrays([10, 40], [1.5, None]),
    }


@pytest.mark.parametrize("name", columns())
@pytest.mark.parametrize("rows", [slice(0, 40), slice(3, 29), slice(39, 40), slice(7, 7)])
def test_every_kind_of_column_arrives(name, rows):
    whole = columns()[name]
    for shared in (ad.share(whole[rows]), ad.share(pa.array(ad.share(whole))[rows])):
        for received in (send(shared), send(send(shared)), send(ad.share(send(shared)))):
            found = pa.array(received)
            found.validate(full=True)
            assert (found.type, found.to_pylist()) == (whole.type, whole[rows].to_pylist())


def test_a_table_arrives_as_a_batch_whose_values_are_the_senders():
    table = pa.table(columns()).replace_schema_metadata({"from": "here"})
    shared = ad.share(pa.concat_tables([table, table]).select(["numbers", "text", "lists"]))
    received = send(shared)
    assert isinstance(received, ad.Batch)
    ours, theirs, again = (pa.record_batch(it) for it in (shared, received, ad.share(received)))
    assert theirs.equals(ours, check_metadata=True) and theirs.schema.metadata
    for name in ("numbers", "lists"):
        places = {file_of(it[name].buffers()[-1].address) for it in (ours, theirs, again)}
        assert len(places) == 1 and None not in places, name


@pytest.mark.parametrize("index", [..., np.s_[::-1, 1::2], np.s_[2, 3], np.s_[:0], np.s_[None, 1]])
def test_a_view_keeps_its_place_and_strides(index):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    view = ad.share(values)[index]
    for received in (send(view), send(ad.share(view.numpy()))):
        np.testing.assert_array_equal(received.numpy(), values[index], strict=True)
        if values[index].size:
            assert place(received) == place(view) is not None
            assert received.numpy().strides == view.numpy().strides


def test_sharing_copies_once_and_pickle_stores_the_values():
    values = np.arange(6).reshape(2, 3).T
    shared = ad.share(values)
    assert ad.share(shared) is shared and place(shared) and shared.tolist() == values.tolist()
    stored = pickle.loads(pickle.dumps(shared))
    assert place(stored) is None and stored.tolist() == values.tolist()
    assert place(send(ad.from_dlpack(values))) is None


def test_names_and_read_only_arrive():
    column = ad.to_arrow(ad.share(np.ones((2, 3))), dim_names=["row", '"x"'])
    tensor = ad.to_tensor(column)
    received = send(tensor)
    assert (received.dim_names, place(received)) == (tensor.dim_names, place(tensor))
    assert not received.numpy().flags.writeable


def test_results_are_made_there():
    table = pa.table({"x": [1.0, 2.0], "tokens": [[1], [2, 3]]})
    with ad.use_allocator("shared"):
        loader = ad.Loader(table, batch_size=2, shuffle=True, columns=["x"])
        results = [
            ad.to_matrix(table.select(["x", "x"])),
            ad.pad(table["tokens"])[0],
            *next(iter(loader)).values(),
        ]
        ragged = ad.to_ragged(table["tokens"], copy=True)
    for result in results:
        assert place(send(result)) == place(result) is not None
    assert place(send(ragged).values) == place(ragged.values) is not None


def add_one(argument, inbox, outbox):
    argument.numpy()[:] += 1
    inbox.get().numpy()[:] += 1
    outbox.put(ad.share(pa.table({"x": [1, 2], "y": ["a", None]})))


@pytest.mark.parametrize("method", METHODS)
def test_a_child_writes_our_memory_and_may_end_after_its_put(method):
    context = multiprocessing.get_context(method)
    both, inbox, outbox = ad.share(np.zeros((2, 3))), context.Queue(), context.Queue()
    child = context.Process(target=add_one, args=(both[0], inbox, outbox))
    child.start()
    inbox.put(both[1])
    while outbox.empty() and child.is_alive():
        child.join(0.3)
    child.join(0.3)
    assert pa.table(outbox.get(timeout=60)).to_pydict() == {"x": [1, 2], "y": ["a", None]}
    child.join()
    assert (child.exitcode, both.tolist()) == (0, [[1] * 3] * 2)


def doubled(tensor, other):
    return ad.share(tensor.numpy() * 2 + other.numpy())


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_takes_and_gives_it(method):
    rows = ad.share(np.arange(6).reshape(3, 2))
    with multiprocessing.get_context(method).Pool(2, maxtasksperchild=1) as pool:
        results = pool.starmap(doubled, [(rows[it], rows[0]) for it in range(3)], chunksize=1)
    assert [it.tolist() for it in results] == [[0, 3], [4, 7], [8, 11]]
    assert all(map(place, results))


def send_twice_and_wait(pipe):
    for _ in range(2):
        pipe.send(ad.share(np.arange(1 << 20)))
    pipe.recv()


def test_each_receiver_needs_its_own_send():
    shared = ad.share(np.arange(2))
    pickle.loads(message := bytes(ForkingPickler.dumps(shared)))
    with pytest.raises(RuntimeError, match="send it once for each receiver"):
        pickle.loads(message)
    assert send(shared).tolist() == send(shared).tolist() == [0, 1]


def test_it_outlives_a_killed_sender_once_it_has_arrived():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=send_twice_and_wait, args=[theirs])
    child.start()
    received, late = ours.recv(), ours.recv_bytes()
    os.kill(child.pid, signal.SIGKILL)
    child.join()
    np.testing.assert_array_equal(received.numpy(), np.arange(1 << 20))
    with pytest.raises(RuntimeError, match="keep the sender alive"):
        pickle.loads(late)


class Batches:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        with ad.use_allocator("shared"):
            padded, _ = ad.pad(pa.array([[index], [index, 1]]))
        return {"padded": padded, "text": ad.share(pa.array([str(index)]))}


@pytest.mark.parametrize("method", METHODS)
def test_dataloader_workers_deliver_it(method):
    from torch.utils.data import DataLoader

    batches = list(DataLoader(Batches(), None, num_workers=2, multiprocessing_context=method))
    assert [it["padded"].tolist() for it in batches] == [[[it, 0], [it, 1]] for it in range(6)]
    assert [pa.array(it["text"])[0].as_py() for it in batches] == list("012345")
    assert all(place(it["padded"]) for it in batches)


def test_ten_thousand_sends_leak_nothing(python):
    python("""
        import multiprocessing, os, numpy as np, arrow_device as ad

        def held():
            maps = open("/proc/self/maps").read().count("memfd:arrow-device")
            pages = int(open("/proc/self/statm").read().split()[1])
            return np.array([maps, len(os.listdir("/proc/self/fd")), pages])

        def growth(step):
            for count in (200, 10_000):
                before = held()
                for _ in range(count):
                    step()
            maps, descriptors, pages = held() - before
            # The thread that serves descriptors may still have the last one, and a socket.
            assert maps == 0 and descriptors <= 2 and pages < 500, (maps, descriptors, pages)

        def receive():
            assert theirs.recv().numpy().sum() == 4096
            theirs.send(None)

        def send():
            ours.send(ad.share(np.ones(4096)))
            ours.recv()

        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=growth, args=[receive])
        child.start()
        growth(send)
        child.join()
        assert child.exitcode == 0
    """)


def test_many_views_cost_one_descriptor():
    whole = ad.share(np.arange(2000))
    send(whole)
    before = len(os.listdir("/proc/self/fd"))
    message = bytes(ForkingPickler.dumps([whole[it] for it in range(2000)]))
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    views = pickle.loads(message) + [send(whole[it]) for it in range(100)]
    assert len(os.listdir("/proc/self/fd")) <= before + 2
    assert [int(it) for it in views] == [*range(2000), *range(100)]


def test_a_dict_and_a_ragged_are_shared_part_by_part():
    shared = ad.share({"x": np.ones(2), "y": ad.to_ragged(pa.array([[1], [2, 3]]))})
    received = send(shared)
    assert place(received["x"]) == place(shared["x"]) is not None
    assert place(received["y"].values) == place(shared["y"].values) is not None
    assert received["y"].offsets.tolist() == [0, 1, 3]


def test_a_child_does_not_wait_for_a_queue_whose_join_is_cancelled(python):
    python("""
        import multiprocessing, numpy as np, arrow_device as ad
        ad._share.EXIT_WAIT_SECONDS = 1e6
        ad.share(np.ones(1))
        context = multiprocessing.get_context("fork")
        queue = context.Queue()
        put = lambda: [queue.cancel_join_thread(), queue.put(b"x" * 10**6)]
        child = context.Process(target=put)
        child.start()
        child.join()
    """)


def test_running_out_of_descriptors_names_the_way_out(python):
    message = python("""
        import resource, numpy as np, arrow_device as ad
        ad.share(np.ones(1))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
        try:
            [ad.share(np.ones(1)) for _ in range(100)]
        except RuntimeError as error:
            print(error)
        print(sum(len(ad.share(np.ones(1))) for _ in range(100)))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        print(len([ad.share(np.ones(1)) for _ in range(100)]))
    """)
    assert message.endswith("hold fewer at once, or raise `ulimit -n`\n100\n100")


def described(shared):
    descriptors, description = _native.describe_shared(shared)
    return [_native.map_file(it) for it in descriptors], description


@pytest.mark.parametrize("make", [np.arange, lambda rows: pa.array(range(rows))])
def test_a_descriptor_that_is_too_short_is_refused(make):
    short, long = ad.share(make(8)), ad.share(make(100_000))
    with pytest.raises(BufferError, match="holds 64 bytes, and 800000 are claimed; send the data"):
        _native.map_shared(described(short)[0], described(long)[1])
    assert len(send(long)) == 100_000


def variants(value):
    """A description with one number changed or one item left out, in every way."""
    if type(value) is int:
        yield from (max(value - 1, 0), value + 1, value + 9, 2**31, 2**63, 2**64 - 1)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            for other in variants(item):
                yield type(value)([*value[:index], other, *value[index + 1 :]])
            if isinstance(value, list):
                yield value[:index] + value[index + 1 :]


@pytest.mark.parametrize("name", [it for it in columns() if it != "nothing"])
def test_a_wrong_description_gives_an_error_or_a_valid_array(name):
    (files, description), refused = described(ad.share(columns()[name])), 0
    for wrong in variants(description):
        try:
            received = _native.map_shared(files, wrong)
        except (BufferError, ValueError, MemoryError):
            refused += 1
        else:
            pa.array(received).validate(full=True)
    assert refused > 5


def outline(value):
    """The sizes of a value's parts."""
    if isinstance(value, list | tuple):
        return [outline(it) for it in value]
    return len(value.encode()) if isinstance(value, str) else type(value)


INDEXED = "text large views keys lists list_views nested maps sparse dense runs"


@pytest.mark.parametrize("name", INDEXED.split())
def test_what_the_sender_rewrites_cannot_lead_out_of_bounds(name):
    shared = ad.share(columns()[name])
    received, late = pa.array(send(shared)), bytes(ForkingPickler.dumps(shared))
    for buffer in filter(None, pa.array(shared).buffers()):
        assert file_of(buffer.address)
        ctypes.memset(buffer.address, 0x7F if name == "runs" else 0xF0, buffer.size)
    received.validate(full=True)
    assert outline(received.to_pylist()) == outline(columns()[name].to_pylist())
    if name == "runs":  # a first run that covers all rows is valid
        pa.array(pickle.loads(late)).validate(full=True)
    else:
        with pytest.raises(ValueError):
            pickle.loads(late)
