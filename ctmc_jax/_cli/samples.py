"""Lines up the rows of several files, by id or else by position."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from ctmc_jax._cli.messages import InputError, quoted, say, warn
from ctmc_jax._cli.source import Source

RowIndices = Int[np.ndarray, " samples"]  # each sample's row in one file, or −1


class Samples:
    """Every sample that any file has, in the order in which they first appear."""

    def __init__(self) -> None:
        self._ids = pa.array([], pa.large_string())
        self._named: dict[Source, np.ndarray] = {}  # the sample of each row
        self._counts: dict[Source, int] = {}

    def __len__(self) -> int:
        return len(self._ids) or next(iter(self._counts.values()))

    def add(self, source: Source, ids: pa.Array | None, count: int) -> None:
        """Adds the samples of a file of outputs. `ids` is `None` if the file has none."""
        self._counts[source] = count
        if ids is not None:
            self._named[source], self._ids = self._number(source, ids)

    def ids(self, start: int, stop: int) -> pa.Array:
        """The ids of those samples or, if no file has any, their numbers."""
        return self._ids[start:stop] if self._named else pa.array(map(str, range(start, stop)))

    def rows(self) -> list[RowIndices]:
        """Each sample's row in each file. Call it once all the files are added."""
        rows = [
            self._invert(self._named[source])
            if source in self._named
            else self._in_order(source, n)
            for source, n in self._counts.items()
        ]
        holders = sum((own >= 0).astype(np.int32) for own in rows)
        for source, own in zip(self._counts, rows, strict=True):
            if len(lacking := np.flatnonzero(own < 0)):
                self._report_lacking(source, lacking, np.any((own >= 0) & (holders > 1)))
        return rows

    def match(self, source: Source, ids: pa.Array | None, count: int) -> RowIndices:
        """Each sample's row in a file of labels, which adds no samples of its own."""
        if ids is None or not self._named:
            if ids is not None:
                say(f"The outputs have no ids, so {source.path} is matched to them by position.")
            return self._in_order(source, count)
        return self._invert(self._number(source, ids)[0])

    def _number(self, source: Source, ids: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """The sample of each id, and all the ids with the new ones last."""
        if (row := pc.index(ids, "").as_py()) >= 0:
            raise InputError(f"{source.place(row)}: the id is empty.")
        encoded = pa.concat_arrays([self._ids, ids]).dictionary_encode()
        samples = encoded.indices.to_numpy()[len(self._ids) :].copy()
        if len(repeated := np.flatnonzero(np.bincount(samples)[samples] > 1)):
            first, second = np.flatnonzero(samples == samples[repeated[0]])[:2].tolist()
            raise InputError(
                f"{source.place(second)}: duplicate id {quoted(ids[first].as_py())}, first seen at "
                f"{source.place(first)}. A file has one row for each sample."
            )
        lacking = np.bincount(samples, minlength=len(self._ids))[: len(self._ids)] == 0
        _check_respelled(source, encoded.dictionary[len(self._ids) :], self._ids.filter(lacking))
        return samples, encoded.dictionary

    def _invert(self, samples: np.ndarray) -> RowIndices:
        rows, known = np.full(len(self), -1, np.int32), samples < len(self)
        rows[samples[known]] = np.flatnonzero(known)
        return rows

    def _in_order(self, source: Source, count: int) -> RowIndices:
        rows = np.arange(count, dtype=np.int32)
        for other, expected in self._counts.items():
            if expected != count:
                raise InputError(
                    f"{source.path} has {count:,} rows, but {other.path} has {expected:,}. Without "
                    "ids, rows are matched by position. Give every file an id column, or the "
                    "same rows."
                )
            if source is not other and source.has_gap and other.has_gap:
                raise InputError(
                    f"{source.path} and {other.path} have empty rows, which may be samples. Remove "
                    "them, or give every file an id column."
                )
        if source.has_gap:
            say(f"{source.path}: its empty rows are not counted as samples.")
        first = next(iter(self._named), None)
        for other, samples in self._named.items():
            if first and len(strays := np.flatnonzero(samples != rows)):
                raise InputError(
                    f"{source.path} has no ids, so its rows are matched by position, but the ids "
                    f"of {first.path} differ from those at {other.place(int(strays[0]))}. Give "
                    "every file an id column."
                )
        if first:
            say(f"{source.path} has no ids, so its rows are taken in the order of {first.path}.")
        return rows

    def _report_lacking(self, source: Source, lacking: np.ndarray, shares_any: np.bool_) -> None:
        example = quoted(self._ids[lacking[0]].as_py())
        if not shares_any:
            own = quoted(self._ids[self._named[source][0]].as_py())
            raise InputError(
                f"{source.path} shares no id with another file: it has {own}, and they have "
                f"{example}. Ids are compared as text."
            )
        warn(
            f"{source.path} lacks {len(lacking):,} of {len(self):,} ids, first {example}, and is "
            "switched off for those samples."
        )


def _check_respelled(source: Source, new: pa.Array, lacking: pa.Array) -> None:
    """Raises if a file's own ids are mostly the ones that it lacks, such as `7` for `007`."""
    if fewest := min(len(new), len(lacking)):
        keys = (pc.replace_substring_regex(x, r"^0+|\.0*$", "") for x in (new, lacking))
        found = pc.index_in(*map(pc.utf8_lower, keys))
        if 2 * len(matches := found.drop_null()) > fewest:
            own, other = new.filter(found.is_valid())[0], lacking.take(matches)[0]
            raise InputError(
                f"{source.path} has ids such as {quoted(own.as_py())} where the other files have "
                f"{quoted(other.as_py())}. Ids are compared as text, so spell them the same."
            )
