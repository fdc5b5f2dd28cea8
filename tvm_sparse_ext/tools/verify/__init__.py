"""Compares a model with TensorFlow, and finds where the two part."""
