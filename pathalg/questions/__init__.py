"""What is asked of a model: prompts, chats and tables of them, read into rows of token ids."""
