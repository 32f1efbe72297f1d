"""Opens the classifiers' files, and finds their coverage from the headers alone."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ctmc_jax import Coverage
from ctmc_jax._cli import parquet
from ctmc_jax._cli.archive import ArchiveFile
from ctmc_jax._cli.classifier import store_logits
from ctmc_jax._cli.delimited import DelimitedFile
from ctmc_jax._cli.messages import InputError, listed, quoted
from ctmc_jax._cli.outputs import AlignedOutputs, Labelled
from ctmc_jax._cli.samples import Samples
from ctmc_jax._cli.sets import SetFlags
from ctmc_jax._cli.source import LABEL_NAMES, OutputFile, Source, tidy
from ctmc_jax._cli.spellings import check_spellings, merge_spellings
from ctmc_jax._cli.strays import classes_of
from ctmc_jax._report.progress import progress


@dataclasses.dataclass(frozen=True)
class Files:
    """A file for each classifier of `coverage`, not yet read."""

    outputs: list[OutputFile]
    names: list[str]
    coverage: Coverage
    scratch: Path
    labels: Source | None
    distinct: list[str]  # names that are no spelling of another

    def check_connected(self) -> None:
        """Raises unless shared classes link all the files."""
        if len(parts := self.coverage.components) == 1:
            return

        def described(part: tuple) -> str:
            firsts = (self.coverage.classes[own[0]] for own in self.coverage._indices)
            owned = zip(self.names, firsts, strict=True)
            return f"{listed(part)} (in {', '.join(n for n, first in owned if first in part)})"

        raise InputError(
            f"The coverage is disconnected: no chain of shared classes links {described(parts[0])} "
            f"to {described(parts[1])}, so nothing weighs one side against the other. Check the "
            "spelling of the classes, add a classifier that overlaps both, or use --rule m-mean. "
            "If a column stands for several classes, say so with --set or --rest."
        )

    def read(self) -> AlignedOutputs:
        """Reads each file through once."""
        stores, samples = [self.scratch / str(k) for k in range(len(self.outputs))], Samples()
        with progress("Reading files", len(stores)) as advance:
            for given, store in zip(self.outputs, stores, strict=True):
                samples.add(given.source, *store_logits(given, store))
                advance()
        masked = self.outputs[0].empty_uncovered
        return AlignedOutputs(self.coverage, stores, samples, samples.rows(), masked)

    def read_labelled(self) -> Labelled:
        """The labels, and the outputs for the samples that have one."""
        assert self.labels is not None
        return self.read().labelled(self.labels, self.distinct)


@contextlib.contextmanager
def open_files(
    files: list[Path] | None,
    logits: list[Path] | None = None,
    ids: list[str] | None = None,
    distinct: list[str] | None = None,
    empty_uncovered: bool = False,
    labels: Path | None = None,
    output: Path | None = None,
    sets: SetFlags | None = None,
) -> Iterator[Files]:
    """`files`, and then any of `logits` that are not among them, with a scratch folder."""
    files, logits, distinct = files or [], logits or [], list(map(tidy, distinct or []))
    paths = [*files, *(path for path in logits if not any(map(path.samefile, files)))]
    if not paths:
        raise InputError("Name the files of outputs, one for each classifier.")
    if output and output.exists():
        if not output.is_file():
            raise InputError(f"The output {output} exists, but is not a regular file.")
        if any(output.samefile(path) for path in [*paths, labels] if path):
            raise InputError(f"The output {output} is also an input. Choose another name.")
    with tempfile.TemporaryDirectory(prefix="ctmc-jax-") as folder:
        scratch, id_names, names = Path(folder), tuple(map(tidy, ids or [])), list(map(str, paths))
        sources = [_open(path, scratch, id_names) for path in paths]
        truth = _open(labels, scratch, id_names, LABEL_NAMES) if labels else None
        _check_id_names(id_names, [*sources, truth] if truth else sources)
        are_logits = [s.holds_logits(any(map(s.path.samefile, logits))) for s in sources]
        found = classes_of(sources, are_logits, distinct, empty_uncovered)
        columns = merge_spellings(names, found, distinct)
        check_spellings(names, columns, distinct)
        outputs = [
            OutputFile(*own, empty_uncovered, distinct)
            for own in zip(sources, columns, are_logits, strict=True)
        ]
        coverage = (sets or SetFlags()).coverage(names, columns, distinct)
        yield Files(outputs, names, coverage, scratch, truth, distinct)


def _open(
    path: Path, scratch: Path, id_names: tuple[str, ...], keys: tuple[str, ...] = ()
) -> Source:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Save what a pipe holds to a file first.")
    if path.suffix.lower() == ".npz":
        return ArchiveFile(path, scratch, id_names)
    if path.suffix.lower() in parquet.SUFFIXES:
        return parquet.ParquetFile(path, id_names)
    return DelimitedFile(path, id_names, keys)


def _check_id_names(id_names: Sequence[str], sources: Sequence[Source]) -> None:
    """A misspelt name would leave the ids to be read as a class, and the rows in any order."""
    found = {source.id_name.casefold() for source in sources if source.id_name is not None}
    if missing := [name for name in id_names if name.casefold() not in found]:
        raise InputError(
            f"--id names {quoted(missing[0])}, but no file has such a column or array. Spell it as "
            f"the header of {sources[0].path} does, or leave the flag out."
        )
