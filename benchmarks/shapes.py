"""The configs of the dense models that the benchmarks build, so that none needs the network."""

from typing import Any

_LLAMA_3 = dict(vocab_size=128256, num_key_value_heads=8, tie_word_embeddings=False)
MODELS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": dict(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "Llama 3 8B": dict(_LLAMA_3, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
    "Llama 3 70B": dict(
        _LLAMA_3, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64
    ),
}
