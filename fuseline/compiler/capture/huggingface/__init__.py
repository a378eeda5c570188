"""All that Fuseline knows about Hugging Face's models. None of it changes a result.

The `transformers` package is never imported: its classes are recognized by their names and methods.
"""
