"""Pairing a checkpoint's tensors with a model's modules."""
