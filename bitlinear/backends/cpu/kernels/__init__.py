"""Kernels for programs, each specialised on a format and on sizes."""
