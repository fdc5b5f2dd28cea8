"""Relax operators. Importing this package registers them, also as `R.sparse` in TVMScript, and
the tuned pipeline."""

import importlib
from typing import Any

from tvm import relax

from . import columns, rows, tables, text  # noqa: F401  (all but the last are for passes alone)
from .checks import after, check_all, check_sizes
from .decoding import combine_sets, ctc_beam_search, ctc_greedy
from .definition import emit
from .dense import elementwise, reduce
from .diagonal import matrix_diag_part, matrix_set_diag
from .embedding_bag import embedding_bags
from .example import dense_feature, locate_features, sparse_feature
from .fill_empty_rows import sparse_fill_empty_rows
from .indexing import (
    bitcast,
    broadcast,
    copy,
    from_scalars,
    gather,
    gather_nd,
    in_bounds,
    invert_permutation,
    one_hot,
    pad,
    patches,
    pick,
    scatter_rows,
    tile,
    weighted_index,
    window,
)
from .loops import loop, write_rows
from .matmul import matmul, pack_panels, packed_matmul, sliding_matmul
from .ordering import merge_rows, run_ids, search_sorted, sort_order, top_positions
from .reshape import sparse_reshape
from .segment import segment_count, segment_reduce
from .selection import drop_repeats, first_occurrences, nonzero, unique
from .sequences import count_runs, cumsum, iota, partition, row_ids, run_indices, stitch
from .stock_cuda import use_the_extra
from .strings import (
    as_string,
    cross_counts,
    cross_hashes,
    equal_strings,
    find_keys,
    fingerprint,
    join_strings,
    string_spans,
)
from .to_dense import sparse_to_dense

__all__ = [
    "after",
    "as_string",
    "bitcast",
    "broadcast",
    "check_all",
    "check_sizes",
    "combine_sets",
    "copy",
    "count_runs",
    "cross_counts",
    "cross_hashes",
    "ctc_beam_search",
    "ctc_greedy",
    "cumsum",
    "dense_feature",
    "drop_repeats",
    "elementwise",
    "embedding_bags",
    "emit",
    "equal_strings",
    "find_keys",
    "fingerprint",
    "first_occurrences",
    "from_scalars",
    "gather",
    "gather_nd",
    "in_bounds",
    "invert_permutation",
    "iota",
    "join_strings",
    "locate_features",
    "loop",
    "matmul",
    "matrix_diag_part",
    "matrix_set_diag",
    "merge_rows",
    "nonzero",
    "one_hot",
    "pack_panels",
    "packed_matmul",
    "pad",
    "partition",
    "patches",
    "pick",
    "reduce",
    "row_ids",
    "run_ids",
    "run_indices",
    "scatter_rows",
    "search_sorted",
    "segment_count",
    "segment_reduce",
    "sliding_matmul",
    "sort_order",
    "sparse_feature",
    "sparse_fill_empty_rows",
    "sparse_reshape",
    "sparse_to_dense",
    "stitch",
    "string_spans",
    "text",
    "tile",
    "top_positions",
    "unique",
    "weighted_index",
    "window",
    "write_rows",
]

PIPELINE = "tvm_sparse"


@relax.register_pipeline(PIPELINE)
def _pipeline(**options: Any) -> Any:
    # Imported when it is asked for, since it is built on these operators.
    return importlib.import_module("..backend.pipeline", __name__).get_pipeline(**options)


use_the_extra()
