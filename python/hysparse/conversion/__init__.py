"""Turning an ordinary model into a student with linear prefill. Needs the `train` extra."""
