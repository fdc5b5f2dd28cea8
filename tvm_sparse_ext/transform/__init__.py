"""TVM passes, one to a file. `backend.pipeline` puts them in order."""

from .block_rows import BlockRows
from .find_narrow_tables import FindNarrowTables
from .flush_denormals import FlushDenormals
from .fold_constants import FoldConstants
from .forward_aliases import ForwardAliases
from .fuse_lookups import FuseLookups
from .fuse_one_hot import FuseOneHot
from .fuse_retrieval import FuseRetrieval
from .group_lookups import GroupLookups
from .hoist_projections import HoistProjections
from .join_columns import JoinColumns
from .lower_calls import BoundAllocations, DropOrdering
from .merge_checks import MergeChecks
from .merge_matmuls import MergeMatmuls
from .merge_shards import MergeShards
from .narrow_tables import NarrowTables
from .pack_matmuls import PackMatmuls
from .schedule_kernels import ScheduleKernels
from .simplify_dense import SimplifyDense
from .simplify_sparse import SimplifySparse
from .sink_windows import SinkWindows
from .stack_columns import StackColumns
from .unify_sizes import UnifySizes
from .view_rows import ViewRows

__all__ = [
    "BlockRows",
    "BoundAllocations",
    "DropOrdering",
    "FindNarrowTables",
    "FlushDenormals",
    "FoldConstants",
    "ForwardAliases",
    "FuseLookups",
    "FuseOneHot",
    "FuseRetrieval",
    "GroupLookups",
    "HoistProjections",
    "JoinColumns",
    "MergeChecks",
    "MergeMatmuls",
    "MergeShards",
    "NarrowTables",
    "PackMatmuls",
    "ScheduleKernels",
    "SimplifyDense",
    "SimplifySparse",
    "SinkWindows",
    "StackColumns",
    "UnifySizes",
    "ViewRows",
]
