"""Nothing is lost to a signal, a kill or a second trainer, and `torchrun` resumes too."""

import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from dudley_fast.train import Trainer, fit, records
from dudley_fast.train.records import read_metrics

from .support.command import assert_same_run, cli

SMALL = "--set", "batch_size=4", "--set", "width=4"


def saved_step(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)["step"]


@contextlib.contextmanager
def in_the_third_step(action, hangup=signal.SIG_DFL):
    step, before = Trainer.step, signal.signal(signal.SIGHUP, hangup)

    def interrupted(trainer, images):
        if trainer.steps == 2:
            action()
        return step(trainer, images)

    try:
        with mock.patch.object(Trainer, "step", interrupted):
            yield
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_first(number, data, tmp_path, capsys):
    with in_the_third_step(lambda: signal.raise_signal(number)):
        assert cli("train", data, "--out", "cut", "--steps", 5, *SMALL) == 128 + number
    assert "saved at step 3" in capsys.readouterr().err
    assert cli("train", data, "--out", "cut", "--steps", 5, "--resume") == 0
    assert cli("train", data, "--out", "whole", "--steps", 5, *SMALL) == 0
    assert_same_run("cut", "whole")


def test_a_hangup_under_nohup_stops_nothing(data):
    with in_the_third_step(lambda: signal.raise_signal(signal.SIGHUP), signal.SIG_IGN):
        assert cli("train", data, "--steps", 5, *SMALL) == 0


@pytest.mark.parametrize("make", [os.pipe, os.openpty])
@pytest.mark.parametrize("stops", [True, False])
def test_output_that_nobody_reads_any_more_loses_nothing(make, stops, data, tmp_path, monkeypatch):
    """Ctrl-C ends `tee` as well, and a hangup closes the terminal."""
    reader, writer = make()

    def leave():
        os.close(reader)
        print("from a Dataset", flush=True)
        if stops:
            signal.raise_signal(signal.SIGINT)

    with open(writer, "w") as stream, in_the_third_step(leave), monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        assert cli("train", data, "--out", "run", "--steps", 5, *SMALL) == (130 if stops else 0)
    assert saved_step(tmp_path / "run") == (3 if stops else 5)


def test_the_checkpoint_comes_before_the_metrics(data, tmp_path):
    with (
        in_the_third_step(lambda: signal.raise_signal(signal.SIGINT)),
        mock.patch.object(records.Records, "log", side_effect=PermissionError),
    ):
        assert cli("train", data, "--out", "run", "--steps", 5, *SMALL) == 1
    assert saved_step(tmp_path / "run") == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_also_reaches_the_loaders_workers_saves(number, tmp_path):
    others = set(multiprocessing.active_children())

    def signal_the_job():
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, number)
        worker.join(0.2)
        assert worker.is_alive()
        signal.raise_signal(number)

    trainer = Trainer(nn.Linear(3, 2), nn.Linear(2, 1), latent_size=3)
    with in_the_third_step(signal_the_job), pytest.raises(KeyboardInterrupt, match="at step 3"):
        fit(trainer, TensorDataset(torch.randn(8, 2)), tmp_path, 50, workers=1)
    assert saved_step(tmp_path) == 3
    assert set(multiprocessing.active_children()) <= others


def keep_training(folder, steps, started):
    os.chdir(folder)
    torch.set_num_threads(1)
    records.Records.picture = lambda self: started.set()  # so that most kills land in a save
    cli("train", "digits", "--out", "cut", "--steps", steps, "--save-every", 1, "--resume")


@pytest.mark.end_to_end
def test_twenty_kills_each_leave_a_run_that_resumes(data, tmp_path, capsys):
    context, dice = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["dudley_fast.train.commands", "torch._dynamo"])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert cli("train", data, "--out", "cut", "--steps", 1, *SMALL) == 0
        for kill in range(20):
            started = context.Event()
            child = context.Process(target=keep_training, args=(tmp_path, 10**6, started))
            child.start()
            try:
                if kill % 4:  # the others die while they start
                    assert started.wait(60)
                if kill == 1:
                    assert cli("train", data, "--out", "cut", "--steps", 10**6, "--resume") == 1
                    assert "another process is training" in capsys.readouterr().err
                time.sleep(dice.uniform(0, 0.15))
            finally:
                child.kill()
                child.join()
            assert child.exitcode == -signal.SIGKILL
        steps = saved_step(tmp_path / "cut") + 2
        assert cli("train", data, "--out", "cut", "--steps", steps, "--resume") == 0
        assert cli("train", data, "--out", "whole", "--steps", steps, *SMALL) == 0
    finally:
        torch.set_num_threads(threads)
    assert_same_run("cut", "whole")
    logged = [row["step"] for row in read_metrics(tmp_path / "cut") if "loss" in row]
    assert logged == sorted(set(logged))


@pytest.mark.end_to_end
@pytest.mark.parametrize("recipe", ["default", pytest.param("gan", marks=pytest.mark.exhaustive)])
def test_two_torchrun_processes_train_and_resume_exactly(recipe, data, tmp_path):
    (data / "t10k-images-idx3-ubyte").unlink()

    def torchrun(*words):
        launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
        loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        command = "-m", "dudley_fast", "train", data, "--device", "cpu", *words
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [*launcher, *loopback, *map(str, command)], check=True, env=environment, timeout=300
        )

    torchrun("--out", "whole", "--steps", 4, "--save-every", 2, "--recipe", recipe, *SMALL)
    torchrun("--out", "cut", "--steps", 2, "--recipe", recipe, *SMALL)
    torchrun("--out", "cut", "--steps", 4, "--resume")
    assert_same_run("cut", "whole")
    first, second = torch.load("cut/checkpoint.pt")["random"]
    assert not torch.equal(first["cpu"], second["cpu"])
    assert cli("train", data, "--out", "cut", "--steps", 5, "--resume") == 0  # now on one process
