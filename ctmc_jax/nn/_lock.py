"""Lets one run at a time write to a directory. The lock of a killed run does not stay behind."""

import contextlib
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from ctmc_jax._base.storage import is_remote

_NAME = ".lock"
_RENEWAL_SECONDS = 10.0
_EXPIRY_SECONDS = 60.0


@contextlib.contextmanager
def lock(directory: epath.Path) -> Iterator[Callable[[], None]]:
    """Locks the directory, or raises. Yields a function that raises if the lock has been lost."""
    if is_remote(directory):
        with contextlib.closing(_Lease(directory)) as lease:
            yield lease.check
        return

    import filelock  # slow to import, and needed only with a directory

    directory.mkdir(parents=True, exist_ok=True)
    # The operating system releases this lock when the process ends, however it ends. The
    # library's fallback is a marker file, which a kill would leave in the next run's way.
    native = filelock.FileLock(directory / _NAME, blocking=False, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(native)
        except filelock.Timeout:
            raise _in_use(directory) from None
        except OSError as error:  # Some network file systems have no locks.
            warnings.warn(
                f"{directory} cannot be locked ({error}), so this run goes on without a lock. "
                "Make sure that no other run writes there.",
                RuntimeWarning,
                stacklevel=2,
            )
        yield lambda: None


class _Lease:
    """A bucket has no locks, so its holder keeps rewriting an object to show that it is alive.

    Every write is conditional on the version that was read, which epath cannot ask for and
    TensorStore can. No two machines' clocks are compared.
    """

    def __init__(self, directory: epath.Path) -> None:
        import tensorstore

        self._directory = directory
        self._holder = secrets.token_hex(8).encode()
        bucket, _, path = str(directory / _NAME).removeprefix("gs://").partition("/")
        spec = {"driver": "gcs", "bucket": bucket, "path": path}
        self._object = tensorstore.KvStore.open(spec).result()

        seen, expiry = self._read(), time.monotonic() + _EXPIRY_SECONDS
        while seen.state == "value" and time.monotonic() < expiry:
            time.sleep(_RENEWAL_SECONDS / 10)
            if (now := self._read()).state == "value" and now.value != seen.value:
                raise _in_use(directory)
            seen = now
        self._replace(seen, self._sign_of_life())
        self.check()

        self._closing = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        if not self._read().value.startswith(self._holder):
            raise _in_use(self._directory)

    def close(self) -> None:
        self._closing.set()
        self._renewer.join()
        self._replace_own(None)

    def _renew(self) -> None:
        while not self._closing.wait(_RENEWAL_SECONDS):
            self._replace_own(self._sign_of_life())

    def _replace_own(self, value: bytes | None) -> None:
        # An outage must not end the run. If it outlasts the lease, `check` finds out.
        with contextlib.suppress(ValueError, OSError):
            if (seen := self._read()).value.startswith(self._holder):
                self._replace(seen, value)

    def _sign_of_life(self) -> bytes:
        return b"%s %d" % (self._holder, time.monotonic_ns())

    def _read(self) -> Any:
        return self._object.read("").result()

    def _replace(self, seen: Any, value: bytes | None) -> None:
        self._object.write("", value, if_equal=seen.stamp.generation).result()


def _in_use(directory: epath.Path) -> ValueError:
    return ValueError(
        f"{directory} is in use by another run, and two would overwrite each other. Wait for that "
        "run to end, stop it, or choose another directory."
    )
