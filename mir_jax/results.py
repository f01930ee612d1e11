"""The records that the commands return, and that `--json` prints. Importing this module must stay cheap."""

from typing import Any, Literal, NotRequired, TypedDict


class MeanIoU(TypedDict):
    """Mean IoU in percent over the earlier steps' classes, the last step's, and both."""

    old: float | None
    new: float | None
    all: float | None


class Scores(TypedDict):
    """Scores in percent, from one confusion matrix. A class with no true pixel has the IoU None."""

    iou: dict[str, float | None]
    miou: MeanIoU
    accuracy: float | None
    pixels: int
    confusion: list[list[int]]  # [true channel][predicted channel]; channel 0 is background
    split: str  # "train", "val", "test", "held-out", "cross-validation", or "none" if nothing could be scored
    unscored: NotRequired[dict[str, int]]  # the labelled pixels of each class that the model lacks
    unscored_fraction: NotRequired[float]  # of all labelled pixels
    note: NotRequired[str]  # what a reader of these scores must know


ShotRecord = TypedDict("ShotRecord", {"class": str, "shot": int, "image": str, "scene": int, "top": int, "left": int})


class TrainingRecord(TypedDict, total=False):
    """How one step was trained, and how it scored."""

    iterations: int
    precision: str
    devices: str
    seconds: float
    seconds_per_iteration: float | None
    input_wait_fraction: float
    scores: Scores
    training_set_scores: Scores  # kept from a stored model; they are not an accuracy
    never_predicted: list[str]
    versions: dict[str, str]
    shots: list[ShotRecord]


class StepResult(TrainingRecord):
    """One step of `train` or `learn`."""

    step: int
    classes: list[str]
    map: NotRequired[str]  # from `demo`
    picture: NotRequired[str]  # from `demo`


class TrainResult(TypedDict):
    """The result of `train`, `learn` and `demo`."""

    model: str  # the last step's directory
    steps: list[StepResult]
    report: NotRequired[str]  # from `demo`


class MapResult(TypedDict):
    """One map of `predict`."""

    image: str
    map: str
    probabilities: str | None
    pixels: dict[str, int]
    hectares: dict[str, float] | None  # None if the ground resolution is unknown


class InitResult(TypedDict):
    """The result of `init`."""

    path: str
    scenes: int
    classes: list[str]
    to_do: list[str]


class SplitDescription(TypedDict):
    """The scene count of one split, and its pixel counts."""

    scenes: int
    pixels: dict[str, int]
    background: int
    ignored: int
    nodata: int


class DatasetDescription(TypedDict):
    """The result of `inspect` on a dataset."""

    kind: Literal["dataset"]
    classes: list[str]
    bands: list[int] | None
    dtype: str | None
    resolution: float | None
    splits: dict[str, SplitDescription]
    problems: list[str]


class ClassDescription(TypedDict):
    """One class of a model."""

    id: int
    name: str
    value: int
    color: str
    step: int


class ModelDescription(TypedDict):
    """The result of `inspect` on a model."""

    kind: Literal["model"]
    classes: list[ClassDescription]
    background: int
    nodata: int
    complete: bool
    parameters: int
    format: int
    inputs: dict[str, Any]  # the fields of `InputSpec`
    settings: dict[str, Any]  # the fields of `Settings` that the next step inherits
    training: TrainingRecord


class ReportResult(TypedDict):
    """The result of `report`."""

    report: str


class ExportResult(TypedDict):
    """The result of `export`."""

    export: str


class CacheEntry(TypedDict):
    """One directory of the per-user cache."""

    kind: str
    path: str
    bytes: int
    last_used: str
    deleted: bool


class CacheResult(TypedDict):
    """The result of `cache`."""

    folder: str
    entries: list[CacheEntry]
