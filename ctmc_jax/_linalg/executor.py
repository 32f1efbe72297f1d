"""Chooses what runs a solve. Every size at which the method changes, and every limit, is here."""

import dataclasses

import jax

from ctmc_jax._linalg.native import library

BACKENDS = ("auto", "native", "xla")
# The platforms that have float64. Any other, such as a TPU, solves in float32 alone.
FLOAT64_PLATFORMS = ("cpu", "cuda", "rocm")

# Limits, past which a chain is refused.
MAX_DENSE_STATES = 4096
MAX_ITERATED_DENSE_STATES = 32_768  # `solver="auto"` iterates on a dense chain between the two
MAX_UPDATES = 20_000_000  # in the sparse rounds of a plan, after which the rest must be dense
MAX_TRANSITIONS = 50_000_000  # in the first round of an ensemble's plan
MAX_XLA_UPDATES = 30_000_000  # XLA's tables are part of its program, at 20 bytes for each
MAX_FRONT_BYTES = 4 * 10**9

# The kernel solves a sparse chain of more states than this by fronts, a row at a time.
MOST_STATES_WITHOUT_FRONTS = 1000
# `solver="auto"` first tries to iterate if the fronts would cost more than this many steps.
LEAST_STEPS_TO_ITERATE = 2000
# Before the fronts of a far larger chain are planned, it is contracted to this many states. That
# shows in a second if it is far past the limit.
CONTRACTED_STATES = 40_000
# A graph whose states have this many neighbours in all takes about a second to order, so that is
# done in a process that Ctrl-C can end.
LEAST_LINKS_ORDERED_APART = 600_000
# Of chains with more edges than this, only the last few compiled programs are kept.
MOST_EDGES_KEPT, LARGE_PROGRAMS_KEPT = 20_000, 8
# The kernel puts one row in each lane of a vector while a block of rows fits the cache, which is
# while a row holds this many numbers. A dense chain, or an ensemble with long runs of columns, can
# fill the vectors by itself, and so does that sooner.
MOST_IN_LANES, MOST_IN_LANES_IF_LONG_RUNS, LONG_RUN = 2**18, 2**14, 64
MOST_DENSE_STATES_IN_LANES, MOST_TRANSIENT_STATES_IN_LANES = 96, 40
# A sum's rounding error grows with its terms. Runs are cut short, and longer sums use float64.
LONGEST_RUN, LONGEST_FLOAT32_SUM = 256, 2048

# A sparse chain's transients are found as a matrix's, which keeps every probability's relative
# accuracy, if it is small or that is cheap. Each time costs n³, and each start so much for an edge.
_MOST_STATES_ALWAYS_DENSE, _CHEAP_TRANSIENT, _COST_OF_EDGE = 64, 2**24, 256
# Up to this many states the sparse method must prove that accuracy, or give way to the matrix.
_MOST_STATES_STRICT, _LEAST_STRICT_STEPS = 1000, 2**14

# XLA solves a core of up to this many states in wide numbers. A larger one is tried in plain floats
# first, for the sake of matrix products.
MOST_WIDE_STATES = 32
# The states in a panel of such a core, on a CPU and on an accelerator, and in one of a larger core.
_CPU_PANEL, _UNROLLED_PANEL, _WIDE_PANEL = 7, 3, 32
# A product of matrices this small is written out term by term, as one loop over the batch. So is a
# wide one this shallow, and a deeper one holds at most so many terms at once.
LARGEST_PRODUCT_WRITTEN_OUT, LONGEST_WIDE_SUM_WRITTEN_OUT, MOST_WIDE_TERMS = 16, 8, 2**22
# A batch that would hold more numbers than this at once goes in blocks.
_DEVICE_MEMORY, _CPU_CACHE = 2**29, 2**19
# A row that plain floats fail costs many ordinary ones, so a block of them is a small share of the
# batch. A batch of unknown length has blocks of a fixed size.
RETRIED_SHARE, RETRIED_ROWS = 16, 32


@dataclasses.dataclass(frozen=True)
class Executor:
    """How a function of rows is to compute. It is chosen when the program is lowered.

    Attributes:
        native: Whether to call the kernel. The other fields concern XLA.
        on_cpu: Whether to loop, in blocks that fit a cache. An accelerator unrolls.
        plain: Whether to try plain floats, and say for which rows that is sound.
        by_factors: Whether a derivative is by rates, probabilities or weights themselves.
        order: Of the derivative that is being found.
    """

    native: bool
    on_cpu: bool
    plain: bool = False
    by_factors: bool = False
    order: int = 0

    def block_size(self, footprint: int) -> int:
        """How many rows to solve at once, if each holds about so many numbers."""
        rows = (_CPU_CACHE if self.on_cpu else _DEVICE_MEMORY) // footprint
        # So few rows fill no vector, and only keep a matrix from lying in one piece.
        return 1 << (rows.bit_length() - 1) if rows >= 8 else 1

    def panels(self, states: int) -> tuple[int, bool]:
        """The most states in a panel of a dense core, and whether to unroll its loops."""
        if states <= MOST_WIDE_STATES:
            return (_CPU_PANEL, False) if self.on_cpu else (_UNROLLED_PANEL, True)
        return (_WIDE_PANEL if states > 5 * _WIDE_PANEL else _WIDE_PANEL // 2), False


def choose(backend: str, platform: str, exporting: bool, has_kernel_form: bool) -> Executor:
    """The executor of a function that is being lowered. A named backend never falls back."""
    on_cpu = platform == "cpu"
    if not has_kernel_form or backend == "xla":
        return Executor(False, on_cpu)
    if backend == "native" and (exporting or not on_cpu):
        reason = "be exported" if exporting else "run on an accelerator"
        raise ValueError(f"backend='native' cannot {reason}. Use backend='auto'.")
    return Executor(on_cpu and not exporting and library.is_built_or_warn(), on_cpu)


def may_use_kernel(backend: str = "auto") -> bool:
    """Whether `choose` could take the kernel.

    Tracing cannot tell which device will run a program, so it refuses only a chain that no device
    could solve. What is past XLA's limits alone is refused when it is lowered for XLA.
    """
    return backend != "xla" and not library.problem


def describe() -> str:
    """The executor that the default device has, in words."""
    platform = jax.default_backend()
    if platform == "cpu" and (vectors := library.instruction_set()):
        return f"the native kernel, with {vectors} vectors"
    return f"XLA, on the {platform.upper()}"


def transient_is_dense(states: int, edges: int, times: int, starts: int) -> bool:
    """Whether to make a sparse chain dense, for so many times and starts of it.

    An accelerator has no other method, and the default device is a guess at what will run.
    """
    device = jax.config.jax_default_device or jax.default_backend()
    cheap = times * states**3 <= max(_CHEAP_TRANSIENT, _COST_OF_EDGE * starts * edges)
    cheap |= states <= _MOST_STATES_ALWAYS_DENSE
    return states <= MAX_DENSE_STATES and (cheap or getattr(device, "platform", device) != "cpu")


def strict_steps(states: int, edges: int, times: int) -> int:
    """The steps in which a sparse transient must prove its relative accuracy, or 0 if it need not.

    They cost about a third of what the matrix would.
    """
    steps = (times if isinstance(times, int) else 1) * states**3 // (edges + 2 * states)
    return min(max(steps, _LEAST_STRICT_STEPS), 2**30) if states <= _MOST_STATES_STRICT else 0


def read_backend(backend: str) -> str:
    """Returns one of `BACKENDS`. Raises for an unknown name, or for a kernel that was not built."""
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Use one of {', '.join(BACKENDS)}.")
    if backend == "native" and not library.instruction_set():
        raise ValueError(f"backend='native' cannot run. {library.problem}")
    return backend
