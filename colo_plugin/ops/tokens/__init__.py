"""Tensors that have the shape of whole rows and hold one context-parallel rank's tokens."""
