"""TensorBoard's event file. Its own writer has a thread, which a full disk would end noisily."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        self.path = folder / f"events.out.tfevents.{time.time_ns()}"
        # The second event hides what an earlier file has from this step on.
        start = {"step": first_step, "session_log": SessionLog(status=SessionLog.START)}
        self.append({"file_version": "brain.Event:2"}, start)

    def append(self, *events: dict[str, Any]) -> None:
        with self.path.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        self.append(*({"step": step, "summary": summary.scalar(*item)} for item in values.items()))

    def add_histogram(self, name: str, values: Tensor, step: int) -> None:
        self.append({"step": step, "summary": summary.histogram(name, values, bins=50)})
