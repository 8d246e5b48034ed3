"""The loader under real trainers, as the manual's recipes have it. `.ci/deep trainers` runs this.

Each test starts this file again as the program of one or more training processes.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import arrow_device as ad
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

ROWS = 203
COLUMNS = {"x": "x", "y": "y", "row": ad.Output.row_index()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    x = np.random.default_rng(0).random((ROWS, 4), "float32")
    table = pa.table({"x": ad.to_arrow(x), "y": x.sum(1)})
    for part in range(3):
        pq.write_table(table[70 * part :][:70], tmp_path / f"data/{part}.parquet", 16)
    return tmp_path


def make(world=1, rank=0, data="data", **options):
    options |= {"shuffle": True, "window": 32, "columns": COLUMNS, "convert": torch.from_dlpack}
    return ad.Loader(
        data, batch_size=16 // world, rank=rank, world_size=world, even=True, seed=0, **options
    )


def run(folder, program, world, *arguments, fails=False):
    """What each rank has logged."""
    for log in folder.glob("log-*"):
        log.unlink()
    command = [sys.executable, __file__, program, *map(str, arguments)]
    if world > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={world}"]
        address = ["--standalone", "--local-addr=127.0.0.1"]
        command[1:1] = launcher + address
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, timeout=300)
    assert (done.returncode != 0) == fails, done.stderr.decode()[-4000:]
    logs = [(folder / f"log-{rank}").read_text() for rank in range(world)]
    return [[json.loads(line) for line in log.splitlines()] for log in logs]


def log(batch, **values):
    with open(f"log-{os.environ.get('RANK', 0)}", "a") as file:
        print(json.dumps({"rows": batch["row"].tolist(), **values}), file=file)


def rows(*ranks):
    """Each step's rows over all ranks."""
    return [[row for it in step for row in it["rows"]] for step in zip(*ranks, strict=True)]


def expected(folder, epochs, **options):
    loader = make(data=folder / "data", **options)
    steps = [batch["row"].tolist() for _ in range(epochs) for batch in loader]
    assert sorted(row for step in steps[:13] for row in step) == list(range(ROWS))
    return steps


def model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)


def loss_of(net, batch):
    return torch.nn.functional.mse_loss(net(batch["x"])[:, 0], batch["y"])


def ddp(last_step="0"):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    loader = make(dist.get_world_size(), dist.get_rank(), splits=4)
    net = torch.nn.parallel.DistributedDataParallel(model())
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    parts, steps = {"model": net, "optimizer": optimizer, "loader": loader}, 0
    if Path("checkpoint").exists():
        for name, state in torch.load("checkpoint").items():
            parts[name].load_state_dict(state)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            (loss := loss_of(net, batch)).backward()
            optimizer.step()
            log(batch, loss=loss.item())
            if (steps := steps + 1) == int(last_step):
                if dist.get_rank() == 0:
                    torch.save({name: it.state_dict() for name, it in parts.items()}, "checkpoint")
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def test_ddp_is_killed_and_resumes_on_two_processes_and_on_one(folder):
    whole = run(folder, "ddp", 2)
    assert rows(*whole) == expected(folder, 3, splits=4)
    before, after = run(folder, "ddp", 2, 18, fails=True), run(folder, "ddp", 2)
    assert [head + tail for head, tail in zip(before, after, strict=True)] == whole
    assert rows(*run(folder, "ddp", 1)) == rows(*whole)[18:]


def lightning(kind, workers, last_step, checkpoint=None):
    import lightning as pl
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model()

        def train_dataloader(self):
            loader = make(self.trainer.world_size, self.global_rank, splits=2)
            loader.set_epoch(self.current_epoch + (self.global_step > 0))
            if kind == "bare":
                return loader
            wrapper = StatefulDataLoader if kind == "stateful" else DataLoader
            return wrapper(loader, batch_size=None, num_workers=int(workers))

        def training_step(self, batch):
            log(batch)
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    # Lightning miscounts with any data if `max_steps` stops it at the end of an epoch.
    epochs, is_inside = divmod(int(last_step), 13)
    limit = {"max_steps": int(last_step)} if is_inside else {"max_epochs": epochs}
    every = {"every_n_train_steps": int(last_step)} if is_inside else {}
    pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        logger=False,
        callbacks=[pl.pytorch.callbacks.ModelCheckpoint(".", "last", **every)],
        **limit,
    ).fit(Module(), ckpt_path=checkpoint)


@pytest.mark.parametrize("world", [1, 2])
def test_lightning_with_workers(folder, world):
    assert rows(*run(folder, "lightning", world, "plain", 2, 39)) == expected(folder, 3, splits=2)


@pytest.mark.parametrize(("kind", "workers"), [("bare", 0), ("stateful", 2)])
@pytest.mark.parametrize("stop", [18, 13])
def test_lightning_resumes(folder, kind, workers, stop):
    before = run(folder, "lightning", 1, kind, workers, stop)
    after = run(folder, "lightning", 1, kind, workers, 39, "last.ckpt")
    assert rows(*before) + rows(*after) == expected(folder, 3, splits=2)


def stateful(last_step="0"):
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = StatefulDataLoader(make(), batch_size=None, num_workers=2)
    first, steps = 0, 0
    if Path("checkpoint").exists():
        first, state = torch.load("checkpoint")
        data.load_state_dict(state)
    for epoch in range(first, 3):
        for batch in data:
            log(batch)
            if (steps := steps + 1) == int(last_step):
                torch.save((epoch, data.state_dict()), "checkpoint")
                sys.exit(1)


def test_a_stateful_data_loader_resumes_in_a_new_process(folder):
    before, after = run(folder, "stateful", 1, 18, fails=True), run(folder, "stateful", 1)
    assert rows(*before) + rows(*after) == expected(folder, 3)


def accelerate(last_step="0"):
    from accelerate import Accelerator

    accelerator, net, steps = Accelerator(cpu=True), model(), 0
    loader = make(accelerator.num_processes, accelerator.process_index, device=accelerator.device)
    net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    accelerator.register_for_checkpointing(loader)
    if Path("checkpoint").exists():
        accelerator.load_state("checkpoint")
    for _ in range(loader.epoch, 2):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(loss := loss_of(net, batch))
            optimizer.step()
            log(batch, loss=loss.item())
            if (steps := steps + 1) == int(last_step):
                accelerator.save_state("checkpoint")
                return accelerator.end_training()
    return accelerator.end_training()


def test_accelerate_on_two_processes(folder):
    whole = run(folder, "accelerate", 2)
    assert rows(*whole) == expected(folder, 2, splits=2)
    before, after = run(folder, "accelerate", 2, 7), run(folder, "accelerate", 2)
    assert [head + tail for head, tail in zip(before, after, strict=True)] == whole


def trainer(checkpoint=None):
    from transformers import Trainer, TrainingArguments

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model()

        def forward(self, **batch):
            log(batch)
            return {"loss": loss_of(self.net, batch)}

    class LoaderTrainer(Trainer):
        def get_train_dataloader(self):
            return make(self.args.world_size, self.args.process_index)

        def get_resumed_dataloader(self, loader, num_batches):
            place = {"epoch": int(self.state.epoch), "step": num_batches}
            loader.load_state_dict(loader.state_dict() | place)
            return loader

    arguments = TrainingArguments("out", num_train_epochs=2, save_steps=18, use_cpu=True)
    LoaderTrainer(Net(), arguments).train(resume_from_checkpoint=checkpoint)


def test_hugging_faces_trainer_on_two_processes(folder):
    steps = expected(folder, 2, splits=2)
    assert rows(*run(folder, "trainer", 2)) == steps
    assert rows(*run(folder, "trainer", 2, "out/checkpoint-18")) == steps[18:]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
