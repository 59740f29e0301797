"""GGUF files as transformers models."""
