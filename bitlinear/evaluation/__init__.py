"""Measuring what packing costs and gains: accuracy, size, latency, and the reports."""
