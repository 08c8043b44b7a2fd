"""Monitoring: metrics and probes in each worker, and the data behind `steelyard top`."""
