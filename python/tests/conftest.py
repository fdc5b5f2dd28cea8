import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests' processes share a cache of machine code, which is not the user's.
if "TVM_SPARSE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="tvm-sparse-cache-")
    os.environ["TVM_SPARSE_CACHE_DIR"] = _cache.name

import cuda_standin
import hypothesis
import pytest

from tvm_sparse_ext.runtime import cuda_driver

# Before TVM is imported, which looks for CUDA once. Workers inherit it.
if cuda_standin.can_build() and cuda_driver.architecture() is None:
    _standin = tempfile.TemporaryDirectory(prefix="cuda-standin-")
    cuda_standin.activate(_standin.name)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("harness")


@pytest.fixture(scope="session")
def model_dir():
    if "TVM_SPARSE_MODEL_DIR" not in os.environ:
        pytest.skip("set TVM_SPARSE_MODEL_DIR to the folder of public model files")
    return Path(os.environ["TVM_SPARSE_MODEL_DIR"])


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A function from a workload's name to its SavedModel folder and its `Model`."""
    import functools

    import workloads

    @functools.cache
    def export(name):
        workload, folder = workloads.MODELS[name](), tmp_path_factory.mktemp(name)
        workload.export(str(folder))
        return folder, workload

    return export
