"""The EHNet paper's comparisons and ablations, with its figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from experiments.common.experiment import SHOT_COUNT_PLACEHOLDER, Experiment, Row, parse_paper_rows
from experiments.common.measures import measure_each_session, measure_session_means
from experiments.common.workspace import Options

CASES = ("1-shot", "5-shot")


def _create_episodic_options(method: str, **method_options: object) -> Options:
    """As in the paper, an episode and a base class's embedding use as many shots as a new class does."""
    shot_options = {"episode_shots": SHOT_COUNT_PLACEHOLDER, "base_shots": SHOT_COUNT_PLACEHOLDER}
    return {"method": method, "method_options": shot_options | method_options}


ROW_LABELS = {
    "mib": "MiB",
    "canet": "CANet",
    "canet-eaus": "CANet +EAUS",
    "pifs": "PIFS",
    "imprint": "Imprinting",
    "pifs-base": "PIFS, base imprinted",
    "imprint-base": "Imprinting, base too",
    "quick": "quick",
    "ehnet-paper": "EHNet as published",
    "ehnet": "EHNet with the prior",
}
ROW_OPTIONS: dict[str, Options] = {
    "mib": {"method": "mib", "head": "deeplabv3", "epochs": 30},
    "canet": _create_episodic_options("canet"),
    "canet-eaus": _create_episodic_options("canet", update="eaus"),
    "pifs": {"method": "pifs", "epochs": 30, "method_options": {"imprint_base": False}},
    "imprint": {"method": "imprint", "epochs": 30, "method_options": {"imprint_base": False}},
    "pifs-base": {"method": "pifs", "epochs": 30},
    "imprint-base": {"method": "imprint", "epochs": 30},
    "quick": {"method": "quick", "epochs": 30},
    "ehnet-paper": _create_episodic_options("ehnet", prior=False),
    "ehnet": _create_episodic_options("ehnet"),
}
_ADDITIONAL_ROW_KEYS = ("imprint", "pifs-base", "imprint-base", "quick", "ehnet")  # not in the paper's tables

_TABLE_1_MEASURES = ("New 0", "Base 1", "New 1", "Base 2", "New 2", "Base 3", "New 3")
_TABLE_2_MEASURES = ("Base 3", "New 3")
_TABLE_1 = """
mib          48.3 25.4 27.2 19.4 20.3 16.2 12.9  52.7 30.8 31.3 29.6 25.7 21.6 19.6
EMNet        50.8 21.8 18.0 16.8 13.5 10.7 10.9  53.5 36.3 32.3 25.4 24.9 19.6 15.8
canet        51.5 33.1 38.8 26.2 28.4 19.5 23.9  55.5 37.2 39.6 31.3 34.6 21.6 25.2
canet-eaus   52.1 46.6 43.1 37.2 39.6 32.6 34.6  54.5 49.3 46.3 39.4 40.9 35.6 36.4
ARNet        54.0 33.4 40.4 27.7 31.3 22.6 25.8  55.9 40.3 38.8 30.9 33.1 24.4 22.1
ARNet+EAUS   54.8 47.9 48.2 41.1 42.9 37.0 36.9  56.4 49.0 47.2 43.1 43.8 38.5 40.2
AAN+CASM     48.2 44.6 42.6 38.5 35.8 33.8 34.2  49.1 45.3 44.3 39.4 37.6 34.6 35.5
XtarNet+CASM 47.4 43.7 41.8 38.7 37.2 34.7 32.0  50.7 45.1 44.9 40.9 41.2 37.8 36.8
pifs         53.9 48.1 46.2 43.6 41.2 38.2 37.4  54.2 49.2 47.5 43.9 42.6 40.1 39.4
ehnet-paper  56.7 51.4 53.2 46.3 46.8 40.9 41.8  57.1 53.4 55.2 50.5 51.2 44.6 45.7
"""
_TABLE_2 = """
mib          15.1 17.0  18.4 19.4
EMNet        10.7 11.8  15.8 18.9
canet        15.6 13.2  19.7 14.9
canet-eaus   23.3 28.1  24.8 30.1
ARNet        13.7 11.6  10.6 11.4
ARNet+EAUS   22.8 26.1  27.7 30.1
AAN+CASM     27.2 29.5  28.4 29.7
XtarNet+CASM 26.1 28.6  25.7 26.8
pifs         28.8 31.4  29.7 31.8
ehnet-paper  29.7 33.1  33.4 36.6
"""


def _create_comparison(dataset_name: str, setting: str, paper_table: str, measures: Sequence[str]) -> Experiment:
    rows = parse_paper_rows(paper_table, CASES, measures, ROW_OPTIONS, ROW_LABELS)
    rows += [Row(key, ROW_LABELS[key], ROW_OPTIONS[key]) for key in _ADDITIONAL_ROW_KEYS]
    return Experiment(
        name=dataset_name.lower(),
        title=f"The few-shot methods on {dataset_name}.",
        cases=CASES,
        rows=rows,
        options={"backbone": "resnet-50", "crop": 320, "epochs": 200, "recipe": "paper"},
        measure=measure_each_session,
        few_shot_setting=setting,
        seeds=range(10),
    )


PASCAL = _create_comparison("PASCAL-5i", "5-5s", _TABLE_1, _TABLE_1_MEASURES)
COCO = _create_comparison("COCO-20i", "20-20s", _TABLE_2, _TABLE_2_MEASURES)


class Variant(NamedTuple):
    """A row of an ablation: EHNet's options, and the paper's mIoU for Base and New."""

    method_options: Options
    paper_base: float
    paper_new: float


def create_ablation(table_number: int, subject: str, variants: Mapping[str, Variant]) -> Experiment:
    """Return one of the paper's ablations, on PASCAL-5i with one shot.

    Args:
        table_number: The table's number in the paper.
        subject: What the table varies, for the help text.
        variants: The rows, by key.
    """
    rows = []
    for key, variant in variants.items():
        options = _create_episodic_options("ehnet", prior=False, **variant.method_options)
        rows.append(Row(key, key, options, {"1-shot": {"Base": variant.paper_base, "New": variant.paper_new}}))
    return replace(
        PASCAL,
        name=f"ehnet-table{table_number}",
        title=f"The EHNet paper's Table {table_number}: {subject}.",
        cases=["1-shot"],
        rows=rows,
        measure=measure_session_means,
    )
