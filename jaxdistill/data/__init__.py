"""The input pipeline: sources, conversations, chat templates, tokenization, splits and packing."""
