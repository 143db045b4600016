"""One decoder for every model family, loaded from and saved to the Hugging Face format."""
