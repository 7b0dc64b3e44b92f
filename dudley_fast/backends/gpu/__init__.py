"""Triton, the CUDA kernels of csrc/cuda and cuDNN as back ends, and the tuner between them."""
