"""Elastic KV-cache memory: several models share one GPU."""
