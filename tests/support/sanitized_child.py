"""Runs recorded launches of csrc/ in a sanitized process, which cannot import torch.

Each buffer gets an allocation of exactly its size, so that any overrun meets a red zone.
"""

import ctypes
import pickle
import sys

sys.path.insert(0, sys.argv[1])
import _C

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
kernel, jobs, buffers = pickle.load(sys.stdin.buffer)
addresses = {
    old: ctypes.memmove(libc.malloc(len(data)), data, len(data)) for old, data in buffers.items()
}


def rebuilt(value):
    if isinstance(value, tuple):
        return tuple(map(rebuilt, value))
    if isinstance(value, dict):
        return addresses[value["address"]]
    return getattr(_C.Type, value) if isinstance(value, str) else value


getattr(_C, kernel)([rebuilt(job) for job in jobs], 0, 0)
results = {old: ctypes.string_at(addresses[old], len(data)) for old, data in buffers.items()}
pickle.dump(results, sys.stdout.buffer)
