"""What an engine is fed: the prompt, its length rules and its sampling settings."""
