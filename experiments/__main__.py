"""`python -m experiments NAME`: one experiment, from its data to its tables."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments import augmentation, claim, federated, finetune, label_sets, specialists, swe
from experiments.config import Experiment, add_flags, override
from experiments.data.loading import load
from experiments.errors import UsageError
from experiments.store import Store, check_folder

EXPERIMENTS: dict[str, Experiment] = {
    "claim": claim.EXPERIMENT,
    "specialists": specialists.EXPERIMENT,
    "augmentation": augmentation.EXPERIMENT,
    "swe": swe.EXPERIMENT,
    "finetune": finetune.EXPERIMENT,
    "federated": federated.EXPERIMENT,
    "sets": label_sets.EXPERIMENT,
}

_CHECKOUT = Path(__file__).parent.parent


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the experiment that the arguments name."""
    flags = _parser().parse_args(arguments)
    experiment, stem = EXPERIMENTS[flags.experiment], f"{flags.experiment}-{flags.preset}"
    folder = flags.run or Path("runs", stem)
    try:
        config = override(experiment.presets[flags.preset], vars(flags))
        check_folder(folder, config)  # Before the data, which can take minutes to prepare.
        dataset = load(config.data, flags.data_dir, flags.archives)
        store = Store(folder, config, dataset.digest)
        if flags.members_from:
            store.adopt(flags.members_from)
        report = experiment.run(config, dataset, store)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes the run.")
    report.save(store.folder, store)
    if flags.publish:
        report.publish(stem, store, _CHECKOUT)
    for table in report.tables.values():
        table.show()
    print(f"The tables, figures and measurements are in {store.folder}.", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m experiments", description="Reproduce a paper.")
    commands = parser.add_subparsers(dest="experiment", required=True)
    for name, experiment in EXPERIMENTS.items():
        summary = (experiment.run.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        default = next(iter(experiment.presets))
        command.add_argument(
            "--preset",
            choices=experiment.presets,
            default=default,
            help=f"The settings that the other flags override (default: {default}).",
        )
        command.add_argument(
            "--run", type=Path, help="The run's folder (default: runs/EXPERIMENT-PRESET)."
        )
        command.add_argument(
            "--data-dir",
            type=Path,
            default=Path("runs", "data"),
            help="Where downloads, prepared data and features are kept (default: runs/data).",
        )
        command.add_argument(
            "--archives", type=Path, help="A folder that already holds the official archives."
        )
        command.add_argument(
            "--members-from",
            type=Path,
            metavar="RUN",
            help="Copy the members that another run has trained with the same settings.",
        )
        command.add_argument(
            "--publish",
            action="store_true",
            help="Also update experiments/results, and the tables and figures in docs.",
        )
        add_flags(command, type(experiment.presets[default]))
    return parser


if __name__ == "__main__":
    main()
