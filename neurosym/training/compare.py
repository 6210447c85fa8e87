"""Methods by seeds, ending in tables and pictures."""

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from neurosym.files import read_text, replacing, write_file
from neurosym.formats.tables import write_csv
from neurosym.training.checkpoint import load_module
from neurosym.training.config import Config, Method, TrainerConfig
from neurosym.training.origin import Origin
from neurosym.training.ranks import is_first
from neurosym.training.registry import task_named
from neurosym.training.results import (
    CHECKPOINT,
    COMPARISON,
    CURVES,
    PREDICTIONS,
    SUMMARY,
    TABLE,
    Metrics,
    read_note,
)
from neurosym.training.running import carry_out, check_folder
from neurosym.training.task import Task

_PICTURED_ROWS = 6
_COUNTS = ["labelled", "unlabelled", "seconds"]
Results = dict[tuple[Method, int], Metrics]


def compare(of_methods: Sequence[Config], seeds: Sequence[int], out: Path) -> pd.DataFrame | None:
    """Run each method's own config with each seed into `out/METHOD-SEED`, unless it has finished there.

    Returns each method's "mean ± standard deviation" texts; of several processes, only in the first.
    """
    config = of_methods[0]
    if any(_has_no_scores(own.trainer) for own in of_methods):
        raise ValueError(
            "trainer.refit takes the validation rows into training, so without trainer.test nothing is "
            "scored; add --trainer.refit=false"
        )
    configs = {
        (own.method, seed): dataclasses.replace(own, seed=seed) for own in of_methods for seed in seeds
    }

    def run_all() -> Results:
        return {pair: carry_out(each, _folder(out, *pair)) for pair, each in configs.items()}

    if not is_first(config):
        run_all()
        return None
    if read_note(out):
        raise FileExistsError(f"{out} holds an unfinished run; choose another --out, or delete it")
    is_finished = COMPARISON.is_finished(out)
    with nullcontext() if is_finished else COMPARISON.claimed(out):
        kept = {pair: check_folder(Origin.of(each), _folder(out, *pair)) for pair, each in configs.items()}
        if is_finished and not all(kept.values()):
            COMPARISON.refuse_used(out)
        results = run_all()
        numbers, texts, page = _tables(config, results, seeds)
        if not is_finished:
            write_file(out / SUMMARY, page)
            _draw(of_methods, results, seeds[0], out)
            write_csv(numbers, out / TABLE)
        elif read_text(out / SUMMARY) != page:  # It compared more methods or seeds.
            COMPARISON.refuse_used(out)
    COMPARISON.tidy(out)
    return texts


def _has_no_scores(trainer: TrainerConfig) -> bool:
    """Early stopping scores the validation rows before a refit. Blank epochs leave room for it."""
    return bool(trainer.refit and not trainer.test and trainer.epochs and not trainer.patience)


def _folder(out: Path, method: Method, seed: int) -> Path:
    return out / f"{method}-{seed}"


def _tables(config: Config, results: Results, seeds: Sequence[int]) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    """Each method's means and standard deviations: as numbers, as texts, and in Markdown."""
    split = "test" if "test" in next(iter(results.values())) else "valid"
    scores = pd.DataFrame(
        {"method": method, **metrics["rows"], **metrics.get(split, {}), "seconds": metrics["seconds"]}
        for (method, _), metrics in results.items()
    ).groupby("method", sort=False)
    means, spreads = scores.mean(), scores.std()

    texts = means.map("{:.4f}".format) + (spreads.map(" ± {:.4f}".format) if len(seeds) > 1 else "")
    texts[_COUNTS] = means[_COUNTS].map("{:,.0f}".format)
    lines = [["method", *texts.columns], ["---"] * (1 + len(texts.columns)), *texts.itertuples()]
    heading = f"`{config.task}`, {split} split: mean ± standard deviation over seeds {list(seeds)}.\n"
    heading += "`labelled` and `unlabelled` count the rows that a method learnt from.\n\n"
    page = heading + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return means.join(spreads.add_suffix("_std")).reset_index(), texts, page


def _draw(configs: Sequence[Config], results: Results, seed: int, out: Path) -> None:
    _save(_curves(results, [config.method for config in configs]), out / CURVES)
    if type(task_named(configs[0].task)).draw is not Task.draw:
        _save(_predictions(configs, seed, out), out / PREDICTIONS)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)


def _curves(results: Results, methods: Sequence[Method]) -> Figure:
    names = ["loss", *next(iter(results.values())).get("valid", {})]
    figure = Figure((3.2 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.set(xlabel="epoch", title="training loss" if name == "loss" else f"validation {name}")
        for (method, _), metrics in results.items():
            points = [{**point, **point.get("valid", {})} for point in metrics["history"]]
            curve = [(point["epoch"], point[name]) for point in points if name in point]
            axes.plot(*zip(*curve, strict=True), color=f"C{methods.index(method)}", label=method)
    legend = {str(line.get_label()): line for line in figure.axes[0].lines}
    figure.axes[0].legend(legend.values(), legend.keys())
    return figure


def _predictions(configs: Sequence[Config], seed: int, out: Path) -> Figure:
    config = configs[0]
    task = task_named(config.task)
    test = task.load(config).test
    x, rows = test.x[:_PICTURED_ROWS], {"label": test.y[:_PICTURED_ROWS]}
    for own in configs:
        module = load_module(_folder(out, own.method, seed) / CHECKPOINT, own.model.class_path)
        rows[own.method] = module.predict(x)[0]
    figure = Figure((1.8 * len(x), 1.8 * len(rows)), layout="constrained")
    for line, (name, states) in zip(
        figure.subplots(len(rows), len(x), squeeze=False), rows.items(), strict=True
    ):
        line[0].set_ylabel(name)
        for axes, features, state in zip(line, x, states, strict=True):
            axes.set(xticks=[], yticks=[])
            task.draw(axes, config, features, state)
    return figure
