"""Reads an `.npz` archive, a block at a time."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib.format import open_memmap

from ctmc_jax._cli.messages import InputError, id_hint, listed
from ctmc_jax._cli.source import (
    LABEL_NAMES,
    Block,
    Source,
    find_id,
    may_be_ids,
    texts,
    tidy,
)

_BLOCK_BYTES = 1 << 22
_ARRAYS = ("classes", "logits", "probs", *LABEL_NAMES)


class ArchiveFile(Source):
    """`classes` and `logits` or `probs`, or else `label`; and perhaps `id`."""

    def __init__(self, path: Path, scratch: Path, id_names: tuple[str, ...]) -> None:
        self.path, self._scratch = path, scratch
        try:
            with zipfile.ZipFile(path) as archive:
                members = {tidy(m.removesuffix(".npy")): m for m in archive.namelist()}
        except zipfile.BadZipFile:
            raise InputError(f"{path} is not an .npz archive. Write it with np.savez.") from None
        self._members = {name.casefold(): member for name, member in members.items()}
        found = find_id(str(path), names := list(members), id_names)
        self.id_name = None if found is None else names[found]
        self._unread = [name for name in names if name.casefold() not in _ARRAYS]

    def classes(self) -> list[str]:
        return self._text(self._one_of("classes")).to_pylist()

    def holds_logits(self, flagged: bool) -> bool:
        logits = self._one_of("logits", "probs") == "logits"
        if flagged and not logits:
            raise InputError(f"{self.path} is named by --logits, but its array is named probs.")
        return logits

    def outputs(self) -> Iterator[Block]:
        name, width = self._one_of("logits", "probs"), len(self.classes())
        shape, dtype, blocks = self._unpack(name)
        if dtype.kind not in "fiub" or shape[1:] != (width,) or not shape[0]:
            raise InputError(
                f"{self.path}: {name} is {dtype} of shape {shape}, but must be real numbers, with "
                f"a row for each sample and a column for each of the {width} classes."
            )
        ids = self._ids(name, shape[0])
        for start, block in blocks:
            yield Block(None if ids is None else ids.slice(start, len(block)), block.astype(float))

    def labels(self) -> tuple[pa.Array | None, pa.Array]:
        labels = self._text(name := self._one_of(*LABEL_NAMES))
        return self._ids(name, len(labels)), labels

    def place(self, row: int) -> str:
        return f"{self.path}, index {row}"

    def _one_of(self, *names: str) -> str:
        if len(found := [name for name in names if name in self._members]) != 1:
            raise InputError(
                f"{self.path} must hold one array named {' or '.join(names)}, but holds "
                f"{listed(list(self._members)) or 'none'}."
            )
        return found[0]

    def _ids(self, name: str, rows: int) -> pa.Array | None:
        if self.id_name is None:
            for other in self._unread:
                shape, dtype, blocks = self._unpack(other.casefold())
                if shape == (rows,) and dtype.kind != "f" and may_be_ids(next(blocks)[1]):
                    raise InputError(f"{self.path} has no ids. {id_hint(other)} If not, remove it.")
            return None
        if len(ids := self._text(self.id_name.casefold())) != rows:
            raise InputError(f"{self.path} has {len(ids):,} ids, but {rows:,} rows of {name}.")
        return ids

    def _text(self, name: str) -> pa.Array:
        shape, dtype, blocks = self._unpack(name)
        if dtype.kind not in "USfiub" or len(shape) != 1 or not shape[0]:
            raise InputError(
                f"{self.path}: {name} is {dtype} of shape {shape}, but must be a list."
            )
        decode = np.strings.decode if dtype.kind == "S" else np.asarray
        try:
            return pa.concat_arrays([texts(decode(x).astype(str).tolist()) for _, x in blocks])
        except UnicodeError as error:
            raise InputError(f"{self.path}: {name} is not UTF-8 text: {error}") from None

    def _unpack(self, name: str) -> tuple[tuple, np.dtype, Iterator[tuple[int, np.ndarray]]]:
        """An array's shape, type and blocks, from a copy: NumPy reads an archive's only whole."""
        unpacked = Path(tempfile.mkdtemp(dir=self._scratch), "array.npy")
        try:
            with zipfile.ZipFile(self.path) as archive, unpacked.open("wb") as copy:
                shutil.copyfileobj(archive.open(self._members[name]), copy)
            array = open_memmap(unpacked, "r")
        except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self.path}: {name} is damaged or holds Python objects, which are never "
                f"unpickled ({error}). Save text as np.array(..., dtype=str)."
            ) from None
        return array.shape, array.dtype, _blocks(unpacked)


def _blocks(path: Path) -> Iterator[tuple[int, np.ndarray]]:
    rows = len(open_memmap(path, "r"))
    step = max(1, _BLOCK_BYTES * rows // path.stat().st_size)
    for start in range(0, rows, step):
        # Mapped anew for each block: the pages of a lasting map would pile up in memory.
        yield start, np.array(open_memmap(path, "r")[start : start + step])
    path.unlink()
