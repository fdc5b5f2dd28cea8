import importlib
import pkgutil

from .table import CASES

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["CASES"]
