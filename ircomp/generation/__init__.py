"""Text from a checkpoint: its tokenizer, its chat template and its sampling, around the decoder.

A start from the cache imports neither the compiler nor ``huggingface_hub``.
"""
