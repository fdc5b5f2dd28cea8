"""TVM passes, one to a file. `tvm_sparse_ext.pipeline` puts them in order."""

from .flush_denormals import FlushDenormals
from .fold_constants import FoldConstants
from .forward_aliases import ForwardAliases
from .fuse_lookups import FuseLookups
from .fuse_one_hot import FuseOneHot
from .group_lookups import GroupLookups
from .lower_calls import BoundAllocations, DropOrdering, HideSubroutines
from .merge_checks import MergeChecks
from .merge_kernels import MergeKernels
from .merge_shards import MergeShards
from .pack_matmuls import PackMatmuls
from .schedule_kernels import ScheduleKernels
from .simplify_sparse import SimplifySparse

__all__ = [
    "BoundAllocations",
    "DropOrdering",
    "FlushDenormals",
    "FoldConstants",
    "ForwardAliases",
    "FuseLookups",
    "FuseOneHot",
    "GroupLookups",
    "HideSubroutines",
    "MergeChecks",
    "MergeKernels",
    "MergeShards",
    "PackMatmuls",
    "ScheduleKernels",
    "SimplifySparse",
]
