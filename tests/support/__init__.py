"""Stand-ins for a GPU, and the plain PyTorch that the tests compare with."""
