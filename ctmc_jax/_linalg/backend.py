"""The choice between the two executors."""

from ctmc_jax._linalg.native import library

BACKENDS = ("auto", "native", "xla")


def read_backend(backend: str) -> str:
    """Returns one of `BACKENDS`. Raises for an unknown name, or for a kernel that was not built."""
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Use one of {', '.join(BACKENDS)}.")
    if backend == "native" and not library.instruction_set():
        raise ValueError(f"backend='native' cannot run. {library.MISSING}")
    return backend


def runs_natively(backend: str, on_cpu: bool, exporting: bool) -> bool:
    """Whether a solve being lowered goes to the kernel. A named backend never falls back."""
    if backend == "native":
        if exporting or not on_cpu:
            reason = "be exported" if exporting else "run on an accelerator"
            raise ValueError(f"backend='native' cannot {reason}. Use backend='auto'.")
        return True
    return backend == "auto" and on_cpu and not exporting and library.is_built_or_warn()
