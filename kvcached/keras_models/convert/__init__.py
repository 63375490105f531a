"""Converts a preset into a folder for vLLM. Only this package imports Keras."""
