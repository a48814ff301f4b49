"""Models, tokenizers and prompt files, read into the shared layer kinds. Configs are read without torch."""
