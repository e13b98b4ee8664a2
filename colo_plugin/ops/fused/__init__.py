"""Compiled stand-ins for the norms, RoPE and gated activations of a model."""
