"""Functions of a batch of rows whose plain ONNX files TensorRT rejects, and which can be repaired for it."""

import torch
import torch.nn.functional as F

from torchferry.core.diagnostics import Diagnostics
from torchferry.jobs import check
from torchferry.options.groups import Request

RANGES = {"batch": (1, 4), "length": (2, 20)}


def in_bytes(x):
    pixels = (x.sigmoid() * 255).to(torch.uint8)
    return (pixels.t() + 200).float(), pixels * 3, (pixels.short() * 300).float(), (pixels.char() - 100).long()


def pools_if_long(x):
    if x.shape[1] > 8:
        x = F.max_pool1d(x, 2)
    return x.sin()


def three_ways(x):
    if x.shape[1] > 8:
        return x[:, 2:].sin()
    if x.shape[1] > 4:
        return x.cos()
    return x.exp()


def appends(x):
    joined = x[:, :1]
    for i in range(x.shape[1]):
        joined = torch.cat([joined, x[:, i, None] * 2, x[:, i, None] + 1], 1)
    return joined


def stops_early(x):
    sums = []
    total = x[:, 0]
    for i in range(x.shape[1]):
        total = total + x[:, i].abs()
        sums.append(total)
        if total.sum() > 6:
            break
    return torch.stack(sums)


def doubles(x):
    y = x.abs() + 1
    while y.sum() < 100:
        y = y * 2
    return y


def indexes(x):
    return x.index_add(1, torch.tensor([0, 0]), x[:, :2]), x.flatten().argmax(), x[:, : int(x.shape[1] * 0.7)]


REPAIRED = {
    each.__name__: each for each in (in_bytes, pools_if_long, three_ways, appends, stops_early, doubles, indexes)
}


def review(path, release):
    return check.run(path, Request.from_keywords(for_=f"tensorrt:{release}"), Diagnostics())


def findings(path, release):
    return review(path, release).findings
