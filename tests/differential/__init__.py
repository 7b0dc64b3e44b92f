"""Random critics against eager PyTorch. `spellings.py` says how to add an op."""
