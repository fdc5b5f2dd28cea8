"""Embedding lookups with pooling, for any number of columns in one launch.

Each column is a row of a table of addresses and sizes, so columns of one kind share their code.
The fast path assumes sorted rows and valid ids, and notices as it goes when that is wrong. Such a
column is then checked in full, and either raises or is copied in sorted order and run again.
"""

from .columns import Lookup, Pooling
from .launch import embedding_bags

__all__ = ["Lookup", "Pooling", "embedding_bags"]
