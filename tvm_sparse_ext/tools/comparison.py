"""Decides whether an output matches TensorFlow's."""

import numpy as np

TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
"""The largest error allowed, relative to an output's largest finite value or to 0.01."""

_QUANTIZED_TOLERANCE, _QUANTIZED_DTYPES = 0.05, ("float32", "int8", "uint8", "int16")
QUANTIZED_NOTE = (
    f"the model is quantised, so the tolerance is {_QUANTIZED_TOLERANCE:.0%}: TFLite also rounds "
    "what goes into each product to 8 bits, where this computes in float32"
)


def compare(
    actual: np.ndarray, expected: np.ndarray, is_quantized: bool = False
) -> tuple[bool, str]:
    """Whether an output matches TensorFlow's, and by how much it differs."""
    expected = np.asarray(expected, object if isinstance(expected, bytes) else None)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            False,
            f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}",
        )
    is_rough = is_quantized and expected.dtype.name in _QUANTIZED_DTYPES
    tolerance = _QUANTIZED_TOLERANCE if is_rough else TOLERANCES.get(expected.dtype.name)
    if tolerance is None:
        wrong = np.count_nonzero(actual != expected)
        return not wrong, f"{wrong} of {expected.size} elements differ"
    ours, theirs = actual.astype("float64"), expected.astype("float64")
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return False, "NaN or infinity differs"
    error = np.abs(ours[finite] - theirs[finite]).max(initial=0)
    allowed = tolerance * np.abs(theirs[finite]).max(initial=0.01)
    return bool(error <= allowed), f"largest error {error:.2g}"


def describe_error(actual: np.ndarray, expected: np.ndarray) -> str:
    """By how much an output differs that is not meant to match."""
    expected = np.asarray(expected)
    is_finite = actual.dtype.name in TOLERANCES and np.isfinite(actual).all()
    if not is_finite or actual.shape != expected.shape or not actual.size:
        return compare(actual, expected)[1]
    errors = np.abs(actual.astype("float64") - expected.astype("float64"))
    largest = np.abs(expected.astype("float64")).max()
    return (
        f"largest error {errors.max():.2g}, mean {errors.mean():.2g}, in values up to {largest:.2g}"
    )


def worst_place(actual: np.ndarray, expected: np.ndarray) -> tuple[int, ...] | None:
    """The index of the element that differs most. None if the shapes or the types differ."""
    expected = np.asarray(expected, object if isinstance(expected, bytes) else None)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not actual.size:
        return None
    errors = np.asarray(actual != expected)
    if expected.dtype.name in TOLERANCES:
        ours, theirs = actual.astype("float64"), expected.astype("float64")
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        with np.errstate(all="ignore"):
            errors = np.where(is_same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    return tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
