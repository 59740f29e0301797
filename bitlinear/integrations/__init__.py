"""Packed models in other libraries, none of which is imported until its user does so."""
