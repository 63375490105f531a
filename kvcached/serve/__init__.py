"""Several models behind one endpoint. Nothing here imports torch or vLLM."""
