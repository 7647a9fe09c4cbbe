"""Workloads that time the engine as its users see it."""
