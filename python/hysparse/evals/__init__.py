"""Judging a model on long contexts: what `hysparse eval` runs."""
