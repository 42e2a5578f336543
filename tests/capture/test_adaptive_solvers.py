"""An adaptive solver has loops on data inside each other, with many branches in the functions that they call."""

import pytest
import torch
from helpers import Apply, assert_matches, run_file

import torchferry


def first_step(y):
    size = y.abs().max()
    if size < 1e-3:
        return torch.tensor(0.5)
    if size > 50 or y.sum() > 60:
        return 5 / size
    return 0.4 / (1 + size)


def next_step(dt, error):
    if error == 0:
        return dt * 2
    if error < 0.5:
        return dt * 1.5
    return dt / 2


def solve(x):
    """A forced outcome can make `dt` zero here, and the inner loop then never ends."""
    t = torch.zeros(())
    dt = first_step(x)
    states = []
    for end in torch.arange(1, x.shape[0] + 1):
        while t < end:
            if not torch.isfinite(x).all():
                raise ValueError("The solution has diverged.")
            dt = torch.minimum(dt, end - t + 0.01)
            error = (dt * x.tanh()).abs().max() * 4
            if error < 1:
                x = x - dt * x.tanh()
                t = t + dt
            dt = next_step(dt, error)
        states.append(x)
    return torch.stack(states)


def test_a_solver_with_many_branches_is_converted(tmp_path):
    path = tmp_path / "model.onnx"
    example = torch.tensor([[1.0, -2.0], [0.5, 3.0]])
    torchferry.convert(Apply(solve), example, path, dynamic={"x": {0: "batch"}}, ranges={"batch": (1, 12)})
    for x in (example[:1], torch.zeros(3, 2), example * 30):
        assert_matches(path, Apply(solve), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nextafter_is_exact(dtype, tmp_path):
    info = torch.finfo(dtype)
    magnitudes = [
        0,
        info.tiny / 4,
        info.tiny,
        info.tiny * 2,
        info.tiny * 3e6,
        info.tiny / info.eps * 2,
        0.1,
        1,
        2,
        1e30,
    ]
    values = torch.tensor([*magnitudes, info.max, torch.inf, torch.nan], dtype=dtype)
    values = torch.cat([values, -values])
    pairs = torch.cartesian_prod(values, values).T.contiguous()
    model = Apply(lambda x: torch.nextafter(x[0], x[1]))
    torchferry.convert(model, torch.randn_like(pairs), tmp_path / "model.onnx")
    [actual] = run_file(tmp_path / "model.onnx", pairs)
    torch.testing.assert_close(torch.from_numpy(actual), model(pairs), rtol=0, atol=0, equal_nan=True)


class Stepping(torch.nn.Module):
    def forward(self, times):
        if not (times[1:] > times[:-1]).all():
            raise ValueError("The times must increase.")
        return times.cumsum(0)


def test_times_that_must_be_sorted_do_not_limit_their_axis(tmp_path):
    path = tmp_path / "model.onnx"
    result = torchferry.convert(Stepping(), torch.tensor([0, 0.3, 1]), path, dynamic={"times": {0: "times"}})
    assert not result.valid_for
    assert_matches(path, Stepping(), torch.arange(7.0))
