"""Our format in transformers' `from_pretrained` and `save_pretrained`."""
