"""Hugging Face's language models on this backend."""
