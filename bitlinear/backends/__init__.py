"""The ways to multiply by a packed matrix, and the choice between them."""
