"""How work is timed: PyTorch's ways and ours, checked and then run in turns."""
