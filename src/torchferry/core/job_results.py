"""What `check`, `run`, `inspect`, `doctor`, `bench`, `replay` and `batch` report, as the fields of `--json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from torchferry.core.interface import Port


class Place(TypedDict):
    """A node's name, and the line of the model's source that it came from."""

    name: str
    where: str | None


class Finding(TypedDict):
    """Nodes of one type that a target cannot take, for one reason."""

    op_type: str
    reason: str
    #: Whether `convert` can rewrite them into what the target takes.
    repairable: bool
    nodes: list[Place]


@dataclass
class Review:
    """The outcome of `check`."""

    file: str
    opset: int | None
    #: What ONNX's checker and the runtime have against the file.
    problems: list[str]
    #: The target that `--for` named, and the nodes that it cannot take.
    target: str | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Summary(TypedDict):
    """One output of a run."""

    name: str
    shape: list[int]
    dtype: str
    #: The range of its finite elements, or None if it has none.
    lowest: float | None
    highest: float | None
    #: For a classifier's scores: the top classes of each row, each with `index`, `label` and `score`.
    classes: list[list[dict[str, Any]]]


class Run(TypedDict):
    """One call of a file."""

    #: The input file, if a folder of them was given.
    input: str | None
    outputs: list[Summary]
    #: Where the outputs were saved.
    files: list[str]
    error: str | None


@dataclass
class Runs:
    """The outcome of `run`: one entry, or one for each file in a folder."""

    runs: list[Run]
    notes: list[str]


@dataclass
class Generated:
    """The outcome of `run` on a folder that generates text."""

    #: What the model wrote, without the prompt and without special tokens.
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    #: The time of the encoder and of all the decoder's steps.
    seconds: float = 0.0
    #: After the first token, for which the model also reads the prompt.
    tokens_per_second: float = 0.0
    notes: list[str] = field(default_factory=list)


class Node(TypedDict):
    """One node of a file. `where` is the line of the model's source that it came from."""

    name: str
    op_type: str
    inputs: list[Port]
    outputs: list[Port]
    where: str | None


@dataclass
class Contents:
    """The outcome of `inspect`."""

    file: str
    target: str
    #: In bytes.
    size: int
    inputs: list[Port]
    outputs: list[Port]
    parameters: int
    opset: int | None = None
    #: The number of nodes of each type.
    operators: dict[str, int] = field(default_factory=dict)
    #: The metadata that torchferry stored in the file. None for a file from another tool.
    metadata: dict[str, Any] | None = None
    nodes: list[Node] = field(default_factory=list)


class Layer(TypedDict):
    """A module or a tensor in a checkpoint."""

    #: Its dotted path, without the prefix.
    name: str
    #: The elements of all the tensors in it.
    parameters: int
    #: None for a module.
    shape: list[int] | None
    dtype: str | None


class CheckpointEntry(TypedDict):
    """A container of named tensors in a checkpoint."""

    #: The value of `--weights-key` that selects it. The top level is `.`.
    name: str
    #: What all its keys start with.
    prefix: str
    parameters: int
    #: The number of tensors of each type.
    dtypes: dict[str, int]
    #: Each module comes before what is in it.
    layers: list[Layer]


@dataclass
class CheckpointContents:
    """The outcome of `inspect` for a PyTorch checkpoint."""

    file: str
    #: In bytes.
    size: int
    entries: list[CheckpointEntry]
    #: What it holds beside the weights, such as the epoch or the arguments of training, by dotted name.
    settings: dict[str, str]
    #: The classes and functions that the file names, and that were not run.
    code: list[str]


class Item(TypedDict):
    """A package, target, provider or problem that `doctor` reports. `fix` is a shell command."""

    name: str
    works: bool
    detail: str
    fix: str | None


@dataclass
class Diagnosis:
    """The outcome of `doctor`."""

    python: str
    packages: list[Item]
    targets: list[Item]
    providers: list[Item]
    #: The opsets that this ONNX Runtime runs.
    opsets: list[int]
    #: What is broken or needed, as opposed to optional and absent.
    problems: list[Item]


class Timing(TypedDict):
    """The speed of one file or model."""

    name: str
    runtime: str
    #: The seconds of one run, as the median over the rounds.
    median: float
    #: The interquartile range of the rounds, divided by their median.
    spread: float
    #: The median, divided by that of the first file.
    ratio: float
    #: The most resident bytes that the runtime's process had after a round. None for PyTorch, which runs in ours.
    peak_memory: int | None
    #: The costliest types of operator, each with its share of the time.
    operators: dict[str, float]
    #: Only for a folder that generates text. One run is then the step for one token.
    tokens_per_second: NotRequired[float]


@dataclass
class Timings:
    """The outcome of `bench`."""

    timings: list[Timing]
    inputs: list[Port]
    threads: int


class ServedCalls(TypedDict):
    """What one file did in a replay. `call` is the class and the method, as in `VAE.decode`."""

    file: str
    call: str
    calls: int
    max_abs_error: float | None


class Failure(TypedDict):
    """The fields of a `ConversionError`."""

    message: str
    where: str | None
    hint: str | None


@dataclass
class Replay:
    """The outcome of `replay`."""

    #: How many calls the files answered.
    calls: int
    #: The largest difference from PyTorch in any output of those. None if nothing was compared.
    max_abs_error: float | None
    #: The script's exit status. It is 1 if an exception ended it.
    script_status: int
    served: list[ServedCalls]
    repairs: list[str]
    warnings: list[str]
    #: Why what the script printed is not to be taken for the files' result. None if it is.
    error: Failure | None


class BatchJob(TypedDict):
    """One job of a batch. Unless it has failed, it has all the other fields of a `Result` too."""

    output: str
    #: `converted`, `unchanged` or `failed`.
    status: str
    #: The MODEL, and the target with its opset and precision.
    model: str
    target: str
    #: The job's own page, unless that could not be written.
    report: str | None
    files: list[str]
    verified: bool
    seconds: NotRequired[float]
    warnings: NotRequired[list[str]]
    error: NotRequired[Failure]


@dataclass
class Batch:
    """The outcome of `batch`."""

    jobs: list[BatchJob]
    seconds: float
