"""Versioned files, written atomically."""

import contextlib
import dataclasses
import glob
import json
import os
import re
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

PathLike = str | os.PathLike[str]
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

_BUCKET = re.compile(r"gs://?")  # pathlib drops the second slash
_URL = re.compile(r"\w{2,}://|s3:/")  # one letter is a Windows drive
_TOKEN_BYTES = 4


def is_remote(path: PathLike) -> bool:
    """Whether `path` is in a Google Cloud Storage bucket."""
    return bool(_BUCKET.match(os.fspath(path)))


def locate(path: PathLike) -> Any:
    """A `pathlib.Path` or, in a bucket, the `etils.epath.Path` that Orbax uses."""
    text = os.fspath(path)
    if bucket := _BUCKET.match(text):
        from etils import epath  # slow to import

        return epath.Path(f"gs://{text[bucket.end() :]}")
    if url := _URL.match(text):
        raise ValueError(
            f"{text} starts with {url[0]}, but must be a local path or start with gs://. "
            "Mount that storage, and give the path there."
        )
    return Path(text)


def absolute(path: PathLike) -> Any:
    """As `locate`, with links resolved. Do not read from it: a link to a pipe does not resolve."""
    # epath would resolve a bucket to a local folder named `gs:`.
    return locate(path) if is_remote(path) else locate(path).resolve()


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yields a local scratch path that replaces `path` if the block ends without an error."""
    target = absolute(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # The suffix is kept because NumPy and matplotlib choose a format by it.
    scratch = target.parent / f".{target.stem}.{secrets.token_hex(_TOKEN_BYTES)}{target.suffix}"
    try:
        if is_remote(target):
            with tempfile.TemporaryDirectory() as folder:
                yield (local := Path(folder, scratch.name))
                # Not straight to the target: an interrupted upload stores what it has so far.
                scratch.write_bytes(local.read_bytes())
        else:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def scratch_files(path: PathLike) -> list[Any]:
    """The scratch files of `atomic(path)`. Unless it is running, a killed process left them."""
    target = absolute(path)
    token = "[0-9a-f]" * (2 * _TOKEN_BYTES)
    return list(
        target.parent.glob(f".{glob.escape(target.stem)}.{token}{glob.escape(target.suffix)}")
    )


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of stored file. Each file carries the name and version that wrote it.

    Attributes:
        name: What the file says that it is.
        version: The version that is written, and whose content loading gives.
        upgrades: For each older version, a function from its content to that of the next.
    """

    name: str
    version: int
    upgrades: Mapping[int, Upgrade] = dataclasses.field(default_factory=dict, hash=False)

    def save_json(self, path: PathLike, content: Mapping[str, Any]) -> None:
        """Writes `content` as one JSON object."""
        with atomic(path) as scratch:
            scratch.write_text(json.dumps(self._stamp(content), indent=1) + "\n", encoding="utf-8")

    def load_json(self, path: PathLike) -> dict[str, Any]:
        """Reads what `save_json` wrote."""
        text = locate(path).read_bytes()
        try:
            content = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{path} is not a {self.name} file: {error}") from error
        return self._unstamp(path, content)

    def save_arrays(self, path: PathLike, arrays: Mapping[str, ArrayLike]) -> None:
        """Writes named arrays as an `.npz` archive."""
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **self._stamp(arrays))

    def load_arrays(self, path: PathLike) -> dict[str, np.ndarray]:
        """Reads what `save_arrays` wrote."""
        source = locate(path)
        try:
            with source.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                content = dict(archive)
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is not a {self.name} file: {error}") from error
        stamp = {key: content[key].tolist() for key in ("format", "version") if key in content}
        return self._unstamp(path, content | stamp)

    def _stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return dict(format=self.name, version=self.version, **content)

    def _unstamp(self, path: PathLike, content: Any) -> dict[str, Any]:
        if not isinstance(content, dict) or content.pop("format", None) != self.name:
            raise ValueError(f"{path} is not a {self.name} file.")
        version = content.pop("version", None)
        while isinstance(version, int) and version in self.upgrades:
            content, version = self.upgrades[version](content), version + 1
        if version != self.version:
            raise ValueError(
                f"{path} has version {version} of the {self.name} format, but this release reads "
                f"up to version {self.version}. Upgrade ctmc_jax to open it."
            )
        return content
