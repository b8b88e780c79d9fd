"""The backend for Hugging Face Transformers."""
