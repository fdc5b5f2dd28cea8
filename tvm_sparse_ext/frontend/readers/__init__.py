"""Readers of model files. They treat a model as data and run no part of it."""
