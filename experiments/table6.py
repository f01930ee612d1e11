"""The MiR paper's Table 6: the size and cost of each model after six steps. It needs no data or weights."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.network_cost import measure_network_cost
from experiments.common.tables import publish_table


class ModelRow(NamedTuple):
    label: str
    backbone: str
    head: str
    paper_figures: Sequence[str] = ("", "", "")  # millions of parameters, "G", and seconds on a TITAN RTX


MODEL_ROWS = [
    ModelRow("MiR", "swin-s", "segtoken", ("64.1", "137.3", "0.068")),
    ModelRow("MiR, block B", "swin-s", "segtoken-b"),
    ModelRow("MiB-D, MiSSNet", "resnet-101", "deeplabv3", ("57.9", "67.7", "0.079")),
    ModelRow("MiB-S, Joint", "swin-s", "upernet"),
    ModelRow("MiR on DeepLab-v3", "resnet-101", "segtoken-deeplabv3"),
    ModelRow("MiR on PSPNet", "resnet-50", "segtoken-pspnet"),
    ModelRow("quick", "swin-s", "ridge"),
]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a directory for the table")
    parser.add_argument("--backbone", help="overrides every row's")
    parser.add_argument("--crop", type=int, default=512)
    parser.add_argument("--steps", type=int, default=6, help="the number of steps, each of one class")
    parser.add_argument("--heads", nargs="+", choices=[row.head for row in MODEL_ROWS], help="only these rows")
    options = parser.parse_args(arguments)
    table = [["Model", "Backbone", "M parameters", "GMACs", "s an image", "M (paper)", "G (paper)", "s (paper)"]]
    for row in MODEL_ROWS:
        if options.heads and row.head not in options.heads:
            continue
        backbone = options.backbone or row.backbone
        cost = measure_network_cost(backbone, row.head, options.steps, options.crop)
        figures = [f"{cost.parameter_count / 1e6:.1f}", f"{cost.mac_count / 1e9:.1f}", f"{cost.seconds:.3f}"]
        table.append([row.label, backbone, *figures, *row.paper_figures])
    table.append(["CoMFormer (paper only)", "resnet-101", "", "", "", "63.0", "81.6", "0.102"])
    publish_table(table, options.out / "table6")


if __name__ == "__main__":
    main()
