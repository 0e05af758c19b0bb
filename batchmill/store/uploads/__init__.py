"""Uploaded files, and the tickets by which they become batches."""
