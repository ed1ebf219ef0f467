"""Wire types: what clients send and what they get back."""
