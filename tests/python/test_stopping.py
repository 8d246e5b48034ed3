"""The loader under signals, forks and the interpreter's end."""

import json
import subprocess
import sys
from pathlib import Path

import arrow_device as ad
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

START = """
    import arrow_device as ad, os, pyarrow as pa, signal, threading, time
"""


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("stop", ["os.kill(os.getpid(), signal.SIGINT)", "raise SystemExit"])
def test_a_state_after_an_interrupt_has_every_batch_that_was_not_given(python, prefetch, stop):
    code = f"""
        def source():
            for row in range(8):
                if row == 3 and "stopped" not in seen:
                    time.sleep(0.01)
                    {stop}
                yield pa.record_batch({{"id": [row]}})

        seen, loader = [], ad.Loader(source, batch_size=1, prefetch={prefetch})
        try:
            for batch in loader:
                seen.append(batch)
        except BaseException:
            seen.append("stopped")
        loader.load_state_dict(loader.state_dict())
        seen.extend(loader)
        print([batch["id"].tolist()[0] for batch in seen if batch != "stopped"])
    """
    assert json.loads(python(START, code)) == list(range(8))


def test_a_batch_whose_conversion_is_interrupted_is_not_counted():
    def convert(tensor):
        if tensor.tolist() == [2]:
            raise KeyboardInterrupt

    loader = ad.Loader(pa.table({"id": range(5)}), batch_size=1, convert=convert)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert loader.state_dict()["step"] == 2


def test_an_interrupt_before_the_first_batch_spends_no_epoch(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    loader = ad.Loader(pa.table({"id": range(5)}), batch_size=1)
    epoch = iter(loader)
    monkeypatch.setattr(epoch, "start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(epoch)
    assert (loader.epoch, loader.state_dict()["epoch"]) == (0, 0)


def test_a_signal_handler_can_close_the_epoch_that_is_waited_for(python):
    code = """
        def source():
            yield pa.record_batch({"id": [0]})
            asked.wait()
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGTERM)
            closed.wait()

        asked, closed = threading.Event(), threading.Event()
        epoch = iter(ad.Loader(source, batch_size=1))
        signal.signal(signal.SIGTERM, lambda *_: epoch.close())
        next(epoch), asked.set()
        print(list(epoch)), closed.set()
    """
    assert python(START, code) == "[]"


@pytest.mark.parametrize("case", ["daemon", "blocked", "late"])
def test_the_interpreter_ends_quietly_under_a_running_source(case):
    command = [sys.executable, Path(__file__).with_name("at_exit.py"), case]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.table({"id": range(40)}), tmp_path / "rows.parquet", row_group_size=10)
    return str(tmp_path / "rows.parquet")


def test_a_fork_waits_for_a_read_of_a_parquet_file(python, path):
    code = f"""
        import pyarrow.parquet as pq

        class Slow(pq.ParquetFile):
            def iter_batches(self, *arguments, **options):
                if not reading.is_set():
                    reading.set(), time.sleep(0.5)
                yield from super().iter_batches(*arguments, **options)

        reading, loader = threading.Event(), ad.Loader(Slow({path!r}), batch_size=10)
        thread = threading.Thread(target=lambda: next(iter(loader)))
        thread.start(), reading.wait()
        if not os.fork():
            signal.alarm(60)
            os._exit(len(list(loader)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(START, code) == "4"


def test_a_query_that_has_run_is_refused_after_a_fork(python, path):
    code = f"""
        import polars as pl

        loader = ad.Loader(pl.scan_parquet({path!r}), batch_size=10)
        list(loader)
        if not os.fork():
            signal.alarm(60)
            try:
                list(loader)
            except ValueError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "Polars can hang" in python(START, code)


def test_a_dataset_is_opened_after_the_main_thread_has_returned(python, path):
    code = f"""
        import pyarrow.dataset as ds

        def train():
            threading.main_thread().join()
            print(len(ad.Loader(dataset, batch_size=10)))

        dataset = ds.dataset({path!r})
        threading.Thread(target=train).start()
    """
    assert python(START, code) == "4"
