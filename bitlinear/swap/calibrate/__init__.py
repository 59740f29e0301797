"""Fitting layers to the inputs that they see on sample data."""
