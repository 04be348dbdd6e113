"""RoPE on batches of sequences, with the arguments that transformers has."""
