"""Rewrites the table of supported operators in docs/operators.md from the registry."""

import itertools
from pathlib import Path

from tvm_sparse_ext.frontend.convert import CONVERTERS

PAGE = Path(__file__).parents[1] / "docs/operators.md"
HEADER = "| family | TensorFlow operators |\n|---|---|\n"


#: For converters that are functions of the library.
FAMILIES = {"arithmetic": "elementwise", "indexing": "gather", "reductions": "reduction"}


def family_of(function):
    module = function.__module__.rpartition(".")[2]
    return FAMILIES.get(module, module).replace("_", " ")


def table():
    entries = sorted(
        (family_of(converter.function), name)
        for name, converter in CONVERTERS.items()
        if not name.startswith("TFLite")
    )
    families = itertools.groupby(entries, lambda entry: entry[0])
    rows = (
        f"| {family} | {', '.join(name for _, name in names)} |\n" for family, names in families
    )
    return HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + table())
