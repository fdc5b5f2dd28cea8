"""Readers turn model files into one neutral graph, and converters turn that into Relax."""
