"""Packed data sets, written by their formats' own libraries."""

import pickle
import struct
import tempfile
from pathlib import Path

import lmdb
import pyarrow as pa
import pyarrow.parquet as pq

from .files import saved


def lmdb_file(values):
    with tempfile.TemporaryDirectory() as folder:
        with lmdb.open(folder, map_size=2**30) as database, database.begin(write=True) as change:
            for number, value in enumerate(values):
                change.put(b"%040x" % number, value)
        return Path(folder, "data.mdb").read_bytes()


def image_cells(values):
    """As Hugging Face's Image feature stores them."""
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.array([{"bytes": value, "path": "a.png"} for value in values], kind)


def parquet_file(row_group_size=100, **columns):
    return saved(lambda file: pq.write_table(pa.table(columns), file, row_group_size))


class Python2Pickler(pickle._Pickler):
    """CIFAR's files come from Python 2, whose strings were bytes, and from an old NumPy."""

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)
        data = value.encode() if isinstance(value, str) else value
        return self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)


def cifar_pickle(rows):
    batch = {"batch_label": "batch", "labels": [0] * len(rows), "data": rows}
    data = saved(lambda file: Python2Pickler(file, 2).dump(batch))
    return data.replace(b"numpy._core", b"numpy.core")
