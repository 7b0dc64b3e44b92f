"""What is to be computed, without any tensor."""
