"""Where each token of a prompt came from, and what is built on that: masks, extension and explanations."""
