"""The outputs of all the files, lined up, as arguments for the library."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from ctmc_jax import Coverage
from ctmc_jax._cli.classifier import Classifier
from ctmc_jax._cli.messages import InputError, listed, quoted, warn
from ctmc_jax._cli.samples import RowIndices, Samples
from ctmc_jax._cli.source import Source
from ctmc_jax._ensemble.names import without_point

_CHUNK_CELLS = 1 << 21
_MAX_LABELLED_CELLS = 500_000_000


class Batch(TypedDict):
    logits: list[Float[np.ndarray, "n _"]]
    weights: Float[np.ndarray, "n classifiers"]  # 0 where a file lacks the sample, and else 1
    covered: NotRequired[list[Bool[np.ndarray, "n _"]]]


class Labelled(NamedTuple):
    """The samples that have a label."""

    ids: pa.Array
    labels: Int[np.ndarray, " n"]  # indices of the classes
    batch: Batch


@dataclasses.dataclass(frozen=True)
class AlignedOutputs:
    """The outputs of every classifier, aligned by sample."""

    coverage: Coverage
    classifiers: list[Classifier]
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

    def labelled(self, source: Source) -> Labelled:
        """Matches a file of labels to the samples."""
        ids, labels = source.labels()
        rows = self.samples.match(source, ids, len(labels))
        empty = np.flatnonzero(pc.equal(labels, "").to_numpy(zero_copy_only=False))
        rows = np.where(np.isin(rows, empty), -1, rows)
        if (rows < 0).all():
            raise InputError(f"{source.path} labels none of the samples.")
        samples, classes = np.flatnonzero(rows >= 0), list(map(str, self.coverage.classes))
        used = labels.take(rows[samples])
        indices = _class_indices(used, classes)
        if len(unknown := np.flatnonzero(indices < 0)):
            raise InputError(
                f"{source.place(int(rows[samples[unknown[0]]]))}: the label "
                f"{quoted(used[unknown[0]].as_py())} is not one of the files' classes, "
                f"{listed(classes)}. A label is a class's name, spelled the same."
            )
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
        # Where the classes are numbers, only the indices that `encode` makes are read as such.
        indices = self.coverage.encode(self.coverage.decode(indices))
        return Labelled(self.samples.ids(0, len(rows)).take(samples), indices, self._take(samples))

    def _columns(self) -> int:
        return sum(map(len, self.coverage.domains))

    def _take(self, samples: Int[np.ndarray, " n"]) -> Batch:
        rows = [own[samples] for own in self.rows]
        batch = Batch(
            logits=[c.take(own) for c, own in zip(self.classifiers, rows, strict=True)],
            weights=(np.stack(rows, axis=1) >= 0).astype(np.float32),
        )
        if self.empty_uncovered:
            batch["covered"] = [~np.isnan(logits) for logits in batch["logits"]]
        return batch


def _class_indices(labels: pa.Array, classes: list[str]) -> Int[np.ndarray, " n"]:
    """Each label's class index, or −1. A label such as `3.0` also matches the one class `3`."""
    numbers = [without_point(name) for name in classes]
    counts = collections.Counter(numbers)
    index = {number: k for k, number in enumerate(numbers) if counts[number] == 1}
    index |= {name: k for k, name in enumerate(classes)}
    distinct = labels.dictionary_encode()
    names = distinct.dictionary.to_pylist()
    found = [index.get(name, index.get(without_point(name), -1)) for name in names]
    return np.array(found, np.int32)[distinct.indices.to_numpy()]
