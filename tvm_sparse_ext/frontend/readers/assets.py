"""Reads the assets of a SavedModel, and no file that is not the model's own."""

from pathlib import Path
from typing import Any

from ...errors import InvalidModelError
from .files import MODEL_FILES
from .protobuf import tensorflow

Asset = tuple[Path, str]
"""A model's folder, and a file name in its `assets`."""


def listed_assets(meta_graph: Any, folder: Path) -> dict[str, Asset]:
    """Each asset, by the node that TensorFlow's loader feeds its path to."""
    assets = list(meta_graph.asset_file_def)
    if "saved_model_assets" in meta_graph.collection_def:
        kind = tensorflow("core.protobuf.meta_graph_pb2").AssetFileDef
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        assets += [kind.FromString(item.value) for item in packed]
    return {a.tensor_info.name.partition(":")[0]: (folder, a.filename) for a in assets}


def is_own_asset(folder: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve()) or _is_in_store(folder, path)


def read_asset(folder: Path, name: str) -> bytes:
    path = folder / "assets" / name
    if not is_own_asset(folder, path):
        raise InvalidModelError(f"the asset {name!r} leads outside the model's folder")
    if not path.is_file():
        raise InvalidModelError(f"the asset {name!r} is missing from {folder / 'assets'}")
    return path.read_bytes()


def _is_in_store(folder: Path, asset: Path) -> bool:
    """Whether the asset and the rest of the model are all links into one store, as in a download
    cache. The store is where the graph really lies, so a link cannot name a place of its own."""
    graph = next(path for name in MODEL_FILES if (path := folder / name).exists())
    store = graph.resolve().parent

    def is_stored(path: Path) -> bool:
        target = path.resolve()
        return path.is_symlink() and (
            target.parent == store or target == store / path.relative_to(folder)
        )

    parts = (path for part in ("assets", "variables") for path in (folder / part).rglob("*"))
    files = [graph, *(path for path in parts if not path.is_dir())]
    return asset in files and all(map(is_stored, files))
