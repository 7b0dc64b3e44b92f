"""Results files as tables, plots and docs."""
