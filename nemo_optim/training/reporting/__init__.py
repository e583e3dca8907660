"""Reports on a run: the banner, metrics, loggers, plot and summary. `nemo-optim report` needs no torch."""
