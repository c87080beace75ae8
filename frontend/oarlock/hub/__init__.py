"""Models in the format of Hugging Face transformers, on the Hub or in a folder."""
