"""The wide benchmark: single layers, drawn at random, in every way that they are used."""
