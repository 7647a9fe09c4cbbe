"""Replicas and prefill workers on Ray Serve. Importing `options` needs no Ray."""
