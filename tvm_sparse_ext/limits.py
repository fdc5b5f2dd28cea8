"""What keeps a small model file from taking unbounded time or memory. See docs/limits.md."""

from .errors import InvalidModelError

MOST_NODES = 1_000_000
DEEPEST_CALL = 100
DEEPEST_LOOP = 8
DEFAULT_STEP_LIMIT, MOST_STEPS = 10_000_000, 2**40
MOST_OUTPUTS = 10_000
MOST_IMPLIED_ELEMENTS = 2**28
DEFAULT_MEMORY_LIMIT = 1 << 34
WASM_MEMORY = (1 << 31) - (1 << 22)  # without its stack and its code's data
_FOLDED_BYTES, _FOLDED_COPIES = 1 << 26, 8


class Allowance:
    """Refuses a model that has more of something than a limit."""

    def __init__(self, most: int, what: str) -> None:
        self._left, self._message = most, f"the model is over the limit of {most:,} {what}"

    def take(self, count: int) -> None:
        self._left -= max(count, 0)
        if self._left < 0:
            raise InvalidModelError(self._message)


def implied_elements() -> Allowance:
    return Allowance(MOST_IMPLIED_ELEMENTS, "constant elements that its file leaves out")


class FoldingBudget:
    """The bytes that may be computed from constants. The rest is computed at run time."""

    def __init__(self) -> None:
        self._left = self._largest = _FOLDED_BYTES

    def note_constant(self, size: int) -> None:
        self._left += _FOLDED_COPIES * size
        self._largest += 2 * size

    def allows(self, size: int) -> bool:
        """Takes `size` from the budget, if that much is left."""
        fits = size <= min(self._left, self._largest)
        self._left -= size * fits
        return fits
