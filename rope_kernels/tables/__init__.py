"""Frequencies, and the cosine and sine tables built from them."""
