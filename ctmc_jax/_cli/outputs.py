"""The outputs of all the files, lined up, as arguments for the library."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from ctmc_jax import Coverage
from ctmc_jax._cli.classifier import read_logits
from ctmc_jax._cli.messages import InputError, listed, quoted, warn
from ctmc_jax._cli.samples import RowIndices, Samples
from ctmc_jax._cli.source import MISSING, Source
from ctmc_jax._cli.spellings import check_spellings, merge_spellings
from ctmc_jax._ensemble.indices import IGNORED, LEFT_OUT, class_index

_CHUNK_CELLS = 1 << 21
_MAX_LABELLED_CELLS = 500_000_000


class Batch(TypedDict):
    logits: list[Float[np.ndarray, "n _"]]
    weights: Float[np.ndarray, "n classifiers"]  # 0 where a file lacks the sample, and else 1
    covered: NotRequired[list[Bool[np.ndarray, "n _"]]]


class Labelled(NamedTuple):
    """The samples that have a label."""

    ids: pa.Array
    labels: np.ndarray  # names, spelled as the classes are
    batch: Batch


@dataclasses.dataclass(frozen=True)
class AlignedOutputs:
    """The outputs of every classifier, aligned by sample."""

    coverage: Coverage
    stores: list[Path]
    samples: Samples
    rows: list[RowIndices]
    empty_uncovered: bool

    def chunks(self) -> Iterator[tuple[pa.Array, Batch]]:
        """Yields ids and batches. The last batch is padded, so that all share one compilation."""
        count = len(self.samples)
        size = min(count, max(1, _CHUNK_CELLS // self._columns()))
        for start in range(0, count, size):
            padded = np.minimum(np.arange(start, start + size), count - 1)
            yield self.samples.ids(start, min(start + size, count)), self._take(padded)

    def labelled(self, source: Source, distinct: list[str]) -> Labelled:
        """Matches a file of labels to the samples, and its names to the classes."""
        ids, labels = source.labels()
        rows, classes = self.samples.match(source, ids, len(labels)), self.coverage.classes
        blanks = {x for x in map(str, (LEFT_OUT, IGNORED)) if class_index(classes).find(x) < 0}
        missing = pa.array(MISSING.difference(classes, distinct) | blanks, labels.type)
        empty = np.flatnonzero(pc.is_in(labels, missing))
        rows = np.where(np.isin(rows, empty), -1, rows)
        if not len(samples := np.flatnonzero(rows >= 0)):
            [example] = self.samples.ids(0, 1).to_pylist()
            raise InputError(f"{source.path} labels none of the ids, such as {quoted(example)}.")
        if len(samples) > (limit := _MAX_LABELLED_CELLS // self._columns()):
            raise InputError(
                f"{source.path} labels {len(samples):,} samples, but the limit for files this "
                f"wide is {limit:,}. Label a random subset."
            )
        if len(unlabelled := np.flatnonzero(rows < 0)):
            [example] = self.samples.ids(unlabelled[0], unlabelled[0] + 1).to_pylist()
            warn(
                f"{source.path} lacks {len(unlabelled):,} of {len(rows):,} labels, first for "
                f"{quoted(example)}. Those samples are left out."
            )
        if unused := len(labels) - len(empty) - len(samples):
            warn(f"{source.path}: {unused:,} labels have no outputs, and are left out.")
        names = _as_classes(source, labels.take(rows[samples]), list(map(str, classes)), distinct)
        return Labelled(self.samples.ids(0, len(rows)).take(samples), names, self._take(samples))

    def _columns(self) -> int:
        return sum(map(len, self.coverage.domains))

    def _take(self, samples: Int[np.ndarray, " n"]) -> Batch:
        rows = [own[samples] for own in self.rows]
        batch = Batch(
            logits=list(map(read_logits, self.stores, map(len, self.coverage.domains), rows)),
            weights=(np.stack(rows, axis=1) >= 0).astype(np.float32),
        )
        if self.empty_uncovered:
            batch["covered"] = [~np.isnan(logits) for logits in batch["logits"]]
        return batch


def _as_classes(
    source: Source, labels: pa.Array, classes: list[str], distinct: list[str]
) -> np.ndarray:
    """The labels, spelled as the classes are. Those that no classifier knows stay as they are."""
    files, encoded = ["the outputs", str(source.path)], labels.dictionary_encode()
    spelled, names = merge_spellings(files, [classes, encoded.dictionary.to_pylist()], distinct)
    known = dict(zip(spelled, classes, strict=True))
    unknown = [name for name in names if name not in known]
    check_spellings(files, [classes, unknown], distinct)
    if len(unknown) == len(names):
        raise InputError(
            f"{source.path}: none of the labels, {listed(names)}, is among the classes, "
            f"{listed(classes)}. A label is a class's name, not its index."
        )
    if unknown:
        warn(f"{source.path}: no classifier knows {listed(unknown)}, so no rule gets them right.")
    return np.array([known.get(name, name) for name in names], object)[encoded.indices]
