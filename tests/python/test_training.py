"""Epochs and states, without and with a DataLoader's workers."""

import copy
import functools
import json
import multiprocessing
import pickle
import random
import warnings
from itertools import islice

import arrow_device as ad
import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")

TABLE = pa.table({"id": range(100)})


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "a.parquet"
    pq.write_table(TABLE, path, row_group_size=9)
    stream = functools.partial(pa.Table.to_reader, TABLE, 7)
    return {"table": TABLE, "files": path, "dataset": ds.dataset(path), "stream": stream}


def make(source=TABLE, **options):
    usual = {"batch_size": 8, "shuffle": True, "seed": 1, "window": 24, "rows": 100}
    return ad.Loader(source, convert=torch.from_dlpack, **usual | options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def epochs(loader, count):
    return [ids(loader) for _ in range(count)]


def workers(loader, count=2, kind=DataLoader, **options):
    if count:
        options.setdefault("multiprocessing_context", "fork")
    return kind(loader, batch_size=None, num_workers=count, **options)


@pytest.mark.parametrize("kind", ["table", "files", "stream"])
def test_a_state_resumes_through_json_and_a_probe(sources, kind):
    expected, loader = epochs(make(sources[kind]), 3), make(sources[kind])
    ids(loader)
    ids(islice(loader, 5))
    iter(loader)
    state = json.loads(json.dumps(loader.state_dict()))
    resumed = make(sources[kind], seed=None)
    resumed.load_state_dict(state)
    iter(resumed)
    resumed.set_epoch(1)
    assert (resumed.state_dict(), resumed.epoch) == (state, 1)
    for own in [pickle.loads(pickle.dumps(resumed)), copy.deepcopy(resumed), resumed]:
        assert epochs(own, 2) == [expected[1][5:], expected[2]]
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert ids(resumed) == expected[0]


@pytest.mark.parametrize("taken", [13, 14])
def test_a_state_after_the_last_batch_starts_the_next_epoch(taken):
    loader, resumed = make(), make()
    ids(islice(loader, taken))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 1 and ids(resumed) == ids(loader)


def test_a_finished_epoch_that_is_asked_for_is_not_repeated():
    loader = make()
    ids(islice(loader, 13))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    assert epochs(loader, 2) == [[], epochs(make(), 2)[1]]


def test_iterators_keep_the_epoch_that_they_were_made_for():
    expected, loader = epochs(make(), 6), make()
    first, second = iter(loader), iter(loader)
    assert [ids(first), ids(second)] == expected[:2]
    third = iter(loader)
    loader.set_epoch(5)
    assert [ids(third), ids(loader)] == [expected[2], expected[5]]


def test_a_subclass_may_have_its_own_batch_size_and_epoch():
    loader = make()
    loader.batch_size, loader.epoch = 1, 7
    assert (loader.batch_size, loader.epoch, ids(loader)) == (1, 7, ids(make()))


def test_a_probe_does_not_spend_a_stream():
    loader = make(iter(TABLE.to_batches(7)))
    iter(loader)
    loader.set_epoch(1)
    assert ids(loader) == epochs(make(lambda: TABLE.to_reader()), 2)[1]


def test_what_is_not_this_loaders_state_is_refused():
    with pytest.raises(ValueError, match="`seed` is 1, and this loader has 2"):
        make(seed=2).load_state_dict(make().state_dict())
    with pytest.raises(TypeError, match="`state_dict`"):
        make().load_state_dict("{}")
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        make().load_state_dict(make().state_dict() | {"worker": [0, 2]})


def test_unequal_ranks_are_warned_of_once_and_even_mends_them():
    table, options = pa.table({"id": range(103)}), {"batch_size": 4, "drop_last": True}
    with pytest.warns(UserWarning, match="12 batches and others 13.*even=True") as caught:
        loader = ad.Loader(table, rank=1, world_size=2, **options)
        assert len(ids(pickle.loads(pickle.dumps(loader)))) == len(ids(loader)) == 13
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        even = [ad.Loader(table, rank=it, world_size=2, even=True, **options) for it in (0, 1)]
        assert [len(ids(it)) for it in even] == [12, 12]


@pytest.mark.parametrize("kind", ["table", "files", "dataset", "stream"])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_nothing(sources, kind, persistent):
    options = {"rank": 1, "world_size": 2, "even": True}
    expected, loader = epochs(make(sources[kind], **options), 7), make(sources[kind], **options)
    data = workers(loader, 3, persistent_workers=persistent)
    for epoch in range(2):
        torch.manual_seed(0)
        assert ids(data) == expected[epoch] and len(data) == 7
    loader.set_epoch(4)
    assert epochs(data, 2) == expected[4:6] and ids(loader) == expected[6]
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "step": 2})
    assert [ids(data), ids(workers(loader, 2))] == [expected[1][2:], expected[2]]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_share_the_count_too(sources, method):
    expected, loader = epochs(make(sources["files"]), 5), make(sources["files"])
    data = workers(loader, persistent_workers=True, multiprocessing_context=method)
    assert epochs(data, 2) == expected[:2]
    loader.set_epoch(3)
    assert [ids(data), ids(loader)] == expected[3:]


def test_other_processes_share_nothing():
    expected, loader = epochs(make(), 3), make()
    assert ids(workers(loader)) == expected[0]

    def rank():
        assert [ids(workers(loader)), ids(loader)] == expected[1:]

    for _ in range(2):
        (process := multiprocessing.get_context("fork").Process(target=rank)).start()
        process.join()
        assert process.exitcode == 0
    assert ids(loader) == expected[1]


class Wrapper(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches()


def test_workers_agree_inside_a_wrapper():
    expected, loader = epochs(make(batch_size=10), 6), make(batch_size=10)
    assert ids(workers(Wrapper(lambda: [*loader, *loader]))) == expected[0] + expected[1]
    assert ids(workers(loader, worker_init_fn=lambda _: loader.set_epoch(4))) == expected[4]
    assert ids(loader) == expected[5]
    own = ids(workers(Wrapper(lambda: make(seed=None))))
    assert sorted(i for batch in own for i in batch) == list(range(100))


def test_the_parent_of_plain_workers_has_no_state():
    loader = make()
    next(iter(workers(loader)))
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        loader.state_dict()


@pytest.mark.parametrize("kind", ["files", "stream"])
@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("taken", [0, 5, 12, 13, 14])
def test_a_stateful_data_loader_resumes(sources, kind, count, persistent, taken):
    def data(**options):
        loader = make(sources[kind], **options)
        return workers(loader, count, StatefulDataLoader, persistent_workers=persistent)

    expected, first, resumed = epochs(make(sources[kind]), 4), data(), data(seed=None)
    ids(first)
    batches = iter(first)
    assert ids(islice(batches, taken)) == expected[1][:taken]
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert epochs(resumed, 2) == (
        [expected[1][taken:], expected[2]] if taken < 14 else expected[2:]
    )


@pytest.mark.parametrize("first", [None, 1])
def test_a_stream_over_a_file_is_read_by_one_worker_and_then_found_spent(tmp_path, first):
    with pa.ipc.new_stream(tmp_path / "a", TABLE.schema) as writer:
        writer.write_table(TABLE, 2)
    data = workers(make(pa.ipc.open_stream(pa.OSFile(str(tmp_path / "a"))), shuffle=False))
    assert ids(islice(data, first)) == ids(make(shuffle=False))[:first]
    with pytest.raises(ValueError, match="`num_workers`"):
        ids(data)


def test_a_stream_in_memory_is_fresh_for_each_forked_worker():
    data = workers(make(TABLE.to_reader(2), shuffle=False))
    next(iter(data))
    assert epochs(data, 2) == [ids(make(shuffle=False))] * 2


def test_a_function_may_open_its_rows_in_any_order():
    data = workers(make(lambda: iter(random.sample(TABLE.to_batches(5), 20))))
    assert sorted(i for batch in ids(data) for i in batch) == list(range(100))


@pytest.mark.parametrize("source", [duckdb.from_arrow, lambda it: pl.DataFrame(it).lazy()])
def test_what_hangs_after_a_fork_is_refused(source):
    with pytest.raises(ValueError, match="num_workers=0"):
        ids(workers(make(source(TABLE))))


def test_arrow_outputs_cross_from_workers():
    table = TABLE.append_column("name", pa.array(map(str, range(100))))
    for batch in workers(make(table, columns={"id": "id", "name": ad.Output.arrow()})):
        assert pa.array(batch["name"]).to_pylist() == [str(it) for it in batch["id"].tolist()]
