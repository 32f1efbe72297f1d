"""Takes the offsets out of NumPy's wide logarithms, before they are rounded to float32.

Log-likelihoods such as −1e8 + 0.3 differ only in digits that float32 drops. A softmax ignores what
its entries share, so the entry that dominates it is subtracted first, in float64.
"""

from typing import Any

import numpy as np
from jaxtyping import Int

from ctmc_jax._linalg import masks

# Rounding moves a logarithm below this size by less than 1e-6, so such an offset is left alone.
_SMALL = 32
# Float32 holds every multiple of this down to a mask of −1e9.
_GRID = 2 * _SMALL
# Rounding moves a logarithm below this size by less than 2e-5.
_LARGE = 512


def has_offset(values: Any) -> bool:
    """Whether it is a NumPy array that may lose an offset's digits in float32."""
    if not isinstance(values, np.ndarray) or values.dtype.itemsize < 8 or not values.size:
        return False
    return not -_SMALL <= values.min() <= values.max() <= _SMALL


def shifted(values: Any, widths: Any = None, added: Any = 0.0, scale: Any = 1.0) -> Any:
    """Subtracts from each softmax's entries the one for which `values * scale + added` is largest.

    Args:
        values: `[..., columns]`. Only an array that `has_offset` is changed.
        widths: How many columns each softmax has. By default there is one softmax.
        added: What else enters the softmax, with −∞ for an entry that does not count. If it is
            `None`, for unknown, the offset is only what the entries share: the one nearest to 0.
        scale: The reciprocal of each column's temperature.
    """
    if not has_offset(values):
        return values
    widths = np.asarray(values.shape[-1:] if widths is None else widths)
    values = values.astype(np.float64, copy=False)
    finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        if added is None:
            offset = np.clip(0, -_top(-values, finite, widths), _top(values, finite, widths))
        else:
            scores = values * scale + added
            counts = finite & (scores > -np.inf)
            offset = _top(values, counts & (scores == _top(scores, counts, widths)), widths)
        offset = np.where(np.isfinite(offset) & (np.abs(offset) > _SMALL), offset, 0)
        # Beside a mask, a finer offset would be rounded out of the mask, and out of nothing else.
        masked = _top(offset - values, finite, widths) > masks.resolution(np.dtype(np.float32))
        offset = np.where(masked, np.round(offset / _GRID) * _GRID, offset)
        if not offset.any():
            offset = 0  # The other arguments' batch axes are then no part of the answer.
        info = np.finfo(np.float32)
        return np.where(finite, (values - offset).clip(info.min, info.max), values)


def _top(values: np.ndarray, counts: np.ndarray, widths: Int[np.ndarray, " groups"]) -> np.ndarray:
    """For each column, the largest value that counts in its softmax."""
    starts = np.cumsum(widths) - widths
    return np.maximum.reduceat(np.where(counts, values, -np.inf), starts, -1).repeat(widths, -1)


def shifted_parts(parts: list[Any], widths: np.ndarray, added: Any, scale: Any = 1.0) -> list[Any]:
    """`shifted`, for one array of all the classifiers' columns or for an array of each one's."""
    if len(parts) == 1:
        return [shifted(parts[0], widths, added, scale)]

    def own(joined: Any, end: int, width: int) -> Any:
        return joined[..., end - width : end] if np.ndim(joined) else joined

    return [
        shifted(part, None, own(added, end, width), own(scale, end, width))
        for part, end, width in zip(parts, np.cumsum(widths), widths, strict=True)
    ]


def remainder(values: Any) -> np.ndarray | None:
    """What float32 drops from the large entries, such as the 3 of −1e9 + 3, if it drops anything.

    No shift helps an entry that is far below the others, yet it counts if it is the only link.
    """
    if not has_offset(values):
        return None
    size = np.abs(values)
    large = (size > _LARGE) & (size < 2**48)  # Past that, a remainder is itself a mask.
    dropped = np.zeros(values.shape)
    dropped[large] = values[large] - values[large].astype(np.float32).astype(values.dtype)
    return dropped if dropped.any() else None
