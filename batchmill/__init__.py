"""Batch LLM generation: every row back exactly once."""
