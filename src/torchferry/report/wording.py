"""Phrases that the terminal and the page share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchferry.core.evidence import LargestError
from torchferry.core.interface import Limit, Port, QuantizationError

_CACHE_LAYER = re.compile(r"^(past_key_values|present)\.\d+\.")


def describe_port(port: Port) -> str:
    """As in `x: float32 [batch, 3, ?, ?]`."""
    sizes = ", ".join("?" if size is None else str(size) for size in port["shape"])
    shape = f"[{sizes}]" if sizes else "scalar"
    return f"{port['name']}: {port['dtype']} {shape}"


def describe_ports(ports: Sequence[Port]) -> list[str]:
    """One line for each, but one for all the layers of a cache, as in `present.N.key: float32 [...], for 12 layers`."""
    groups: dict[str, list[Port]] = {}
    for port in ports:
        without_layer = port | {"name": _CACHE_LAYER.sub(r"\1.N.", port["name"])}
        groups.setdefault(describe_port(without_layer), []).append(port)
    lines = []
    for line, group in groups.items():
        lines.append(f"{line}, for {len(group)} layers" if len(group) > 1 else describe_port(group[0]))
    return lines


def describe_valid_sizes(inputs: Sequence[Port], limits: Sequence[Limit]) -> list[str]:
    """Returns one line for each limit in `valid_for`, or one that says why there is none."""
    if limits:
        return [limit["text"] for limit in limits]
    if all(isinstance(size, int) for port in inputs for size in port["shape"]):
        return ["these shapes only"]
    return ["any size on the dynamic axes"]


def describe_largest_error(largest: LargestError, probes: int, outputs: Sequence[Port]) -> str:
    """This is for a file that passed, whose every error is therefore within the tolerance for rounding."""
    if largest.absolute == 0:
        return f"none, over {probes} probes"
    dtypes = {port["dtype"] for port in outputs}
    coarsest = next((dtype for dtype in ("float16", "float32", "float64") if dtype in dtypes), "float32")
    errors = f"{largest.absolute:.1e} absolute, {largest.relative:.1e} relative"
    if largest.has_quantization_steps:
        return f"{errors}, over {probes} probes: steps of the model's own quantization"
    return f"{errors}, over {probes} probes: {coarsest} rounding"


def describe_precision(precision: QuantizationError | None) -> dict[str, list[str]]:
    """Returns the lines of a conversion that quantized, by their title. `verify` has no float file to compare with."""
    if precision is None or "size" not in precision:
        return {}
    size = f"{describe_bytes(precision['size'])}, and {describe_bytes(precision['float_size'])} in float32"
    latency = f"{precision['latency'] * 1000:.3g} ms here, and {precision['float_latency'] * 1000:.3g} ms in float32"
    return {"precision": [precision["kind"]], "size": [size], "latency": [latency], "error": [_stated_error(precision)]}


def describe_stored_precision(precision: QuantizationError | None) -> dict[str, list[str]]:
    """Returns the lines for what a quantized file states about itself, by their title."""
    if precision is None:
        return {}
    errors = [_stated_error(precision)]
    if "median_probe_error" in precision:
        median = precision["median_probe_error"]
        worst = precision["worst_probe_error"]
        errors.append(f"{median:.3g} on the median of the made-up probes, and {worst:.3g} on the worst")
    ranges = [f"{name} from {low:.3g} to {high:.3g}" for name, (low, high) in precision.get("ranges", {}).items()]
    return {"precision": [precision["kind"]], "error": errors, "calibrated on": ranges}


def _stated_error(precision: QuantizationError) -> str:
    return f"{precision['error']:.3g} against the float file, of a permitted {precision['max_error']:g}"


def describe_version() -> str:
    """As in `torchferry 0.1.0`."""
    from importlib import metadata  # It is slow to import, and few commands need it.

    try:
        return f"torchferry {metadata.version('torchferry')}"
    except metadata.PackageNotFoundError:
        return "torchferry, from a checkout that is not installed"


def describe_bytes(count: int) -> str:
    """As in `12.5 kB` or `0.3 MB`."""
    if count >= 1e5:
        return f"{count / 1e6:.1f} MB"
    return f"{count / 1e3:.1f} kB"
