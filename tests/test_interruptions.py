"""Nothing is lost to a signal, a kill or a second trainer, and `torchrun` resumes too."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

from dudley_fast.train import Trainer, records
from dudley_fast.train.records import read_metrics

from .support.command import assert_same_run, cli

SMALL = "--set", "batch_size=4", "--set", "width=4"


def saved_step(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)["step"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(number, data, tmp_path, monkeypatch, capsys):
    step = Trainer.step

    def interrupted(trainer, images):
        if trainer.steps == 2:
            os.kill(os.getpid(), number)
        return step(trainer, images)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        assert cli("train", data, "--out", "cut", "--steps", 5, *SMALL) == 128 + number
    assert "saved at step 3" in capsys.readouterr().err
    assert cli("train", data, "--out", "cut", "--steps", 5, "--resume") == 0
    assert cli("train", data, "--out", "whole", "--steps", 5, *SMALL) == 0
    assert_same_run("cut", "whole")


def keep_training(folder, steps, started):
    os.chdir(folder)
    torch.set_num_threads(1)
    records.Records.picture = lambda self: started.set()  # so that most kills land in a save
    cli("train", "digits", "--out", "cut", "--steps", steps, "--save-every", 1, "--resume")


@pytest.mark.end_to_end
def test_twenty_kills_each_leave_a_run_that_resumes(data, tmp_path, capsys):
    context, dice = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["dudley_fast.cli", "torch._dynamo"])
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
