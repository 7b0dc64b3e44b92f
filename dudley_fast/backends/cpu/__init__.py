"""The C++ kernels of csrc/cpu as a back end."""
