"""`python -m benchmarks.million FOLDER` writes the files behind docs/files.md's memory figure.

Every classifier is a restriction of one distribution, so the merged row for an id is known: its top
class is the id's number modulo 100.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

ROWS, CLASSES = 1_000_000, 100


def main(folder: Path) -> None:
    """Writes two tables and two archives, each with its rows in another order."""
    rng = np.random.default_rng(0)
    ids = np.array([f"images/validation/sample-{row:07}.jpg" for row in range(ROWS)])
    names = np.array([f"class{i:02}" for i in range(CLASSES)])
    logits = 3 * rng.standard_normal((ROWS, CLASSES), np.float32)
    logits[np.arange(ROWS), np.arange(ROWS) % CLASSES] = logits.max(1) + 1

    def shuffled(columns: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = rng.permutation(ROWS)
        return ids[rows], names[columns], logits[rows, columns]

    def write_table(name: str, columns: slice) -> None:
        own, classes, values = shuffled(columns)
        probs = np.exp(values) / np.exp(values).sum(1, keepdims=True)
        pyarrow.csv.write_csv(pa.table([own, *probs.T], ["id", *classes]), folder / name)

    folder.mkdir(parents=True, exist_ok=True)
    write_table("all.csv", slice(None))
    write_table("low.csv", slice(60))
    own, classes, values = shuffled(slice(None))
    np.savez(folder / "all.npz", id=own, classes=classes, logits=values.astype(np.float64))
    own, classes, values = shuffled(slice(40, None))
    np.savez(folder / "high.npz", id=own, classes=classes, logits=np.asfortranarray(values))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
