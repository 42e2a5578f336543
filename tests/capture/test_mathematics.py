"""Operators that ONNX lacks are decomposed, and match PyTorch at sizes that the example did not have."""

import pytest
import torch
import torch.nn.functional as F
from helpers import ROWS, Apply, assert_loaded_matches, assert_matches, convert_right
from torch import fft, linalg, nn, special
from torch.nn.utils import rnn

import torchferry

SHAPES = [(2, 12), (1, 9), (3, 31)]
WINDOW = torch.hann_window(8)


def complex_arithmetic(x):
    z = torch.view_as_complex(torch.stack([x, x.cos()], -1)) * torch.polar(torch.ones_like(x), x)
    z.imag += 1
    return torch.view_as_real((z.conj() / (z + 3j)).exp().cumsum(1) ** 2), z.abs(), z.angle(), z.sqrt().real


def masked_spectrum(x):
    spectrum = torch.stft(x, 8, 2, window=WINDOW, return_complex=True)
    return torch.istft(spectrum * spectrum.abs().sigmoid(), 8, 2, window=WINDOW, length=x.shape[1])


ROW_FUNCTIONS = {
    "complex": complex_arithmetic,
    "fft": lambda x: (torch.view_as_real(fft.fftshift(fft.fft2(x, norm="ortho"))), fft.hfft(x), fft.ifft(x, 7).imag),
    "rfft": lambda x: fft.irfft(fft.rfft(x) * fft.rfftfreq(x.shape[1]), x.shape[1]),
    "stft": masked_spectrum,
    "scans": lambda x: (x.cumprod(1), *x.cummax(1), *x.cummin(0), x.logcumsumexp(1)),
    "order": lambda x: (
        *x.median(1),
        *x.kthvalue(3, 1),
        x.quantile(torch.tensor([0.1, 0.75]), 1),
        x.round().mode(1)[0],
    ),
    "nan": lambda x: (x.log().nanmedian(1)[0], x.log().nanquantile(0.4, 1), torch.fmax(x.log(), x)),
    "search": lambda x: (torch.searchsorted(x.sort(1)[0], x * 0.5), torch.bucketize(x, torch.tensor([-1.0, 0, 2]))),
    "counts": lambda x: (
        x.histc(5, -2, 2),
        x.abs().long().flatten().bincount(),
        torch.isin(x.long(), torch.tensor([1])),
    ),
    "unique": lambda x: (*x.round().unique(return_inverse=True, return_counts=True), x.sign().unique_consecutive()),
    "scatter": lambda x: [
        x.scatter_reduce(1, x.abs().long(), x.cos(), kind, include_self=False) for kind in ("mean", "prod", "amax")
    ],
    "masked": lambda x: x.masked_scatter(x > 0, x.flip(1)),
    "special": lambda x: (special.i0e(9 * x), special.i1(x), special.erfcx(x.abs()), special.log_ndtr(9 * x)),
    "inverse": lambda x: (
        x.tanh().mul(0.99).erfinv(),
        special.ndtri(x.sigmoid()),
        (9 * x).abs().lgamma(),
        x.exp().digamma(),
    ),
    "bits": lambda x: (*x.frexp(), x.copysign(-x), torch.gcd((x * 99).long(), torch.tensor(36))),
    "distances": lambda x: (F.pdist(x.mT), torch.cdist(x.mT, x.mT + 1)),
    "bags": lambda x: F.embedding_bag(x.abs().long(), torch.arange(40.0).view(20, 2), mode="mean"),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_function_of_rows_matches_pytorch(tmp_path, name):
    convert_right(tmp_path, ROW_FUNCTIONS[name], SHAPES, ROWS)


def nearest_rotation(a):
    u, s, vh = linalg.svd(a)
    return u @ vh, s


def eigen(a):
    values, vectors = linalg.eigh(a + a.mT)
    return values, vectors * values[:, None].tanh() @ vectors.mT


MATRIX_FUNCTIONS = {
    "solve": lambda a: (linalg.solve(a, a.cos()), a.inverse(), a.det(), *a.slogdet()),
    "triangles": lambda a: (
        linalg.cholesky(a @ a.mT),
        linalg.solve_triangular(a.flip(1), a, upper=False),
        *linalg.qr(a),
    ),
    "svd": nearest_rotation,
    "eigh": eigen,
    "pinv": lambda a: (linalg.pinv(a[:, :2]), linalg.matrix_rank(a[:, :, :1] @ a[:, :1], atol=1e-3)),
    "exp": lambda a: linalg.matrix_exp(a / 8),
}


@pytest.mark.parametrize("size", [3, 14])
@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_linear_algebra_matches_pytorch(tmp_path, name, size):
    # A heavy antidiagonal keeps the matrices well conditioned, and makes elimination pivot.
    antidiagonal = torch.eye(size).flip(0) * 3 * size**0.5
    shapes = [(batch, size, size) for batch in (2, 1, 5)]
    convert_right(tmp_path, lambda x: MATRIX_FUNCTIONS[name](x.tanh() + antidiagonal), shapes, {"x": {0: "batch"}})


def test_singular_vectors_as_outputs_are_refused(tmp_path):
    """Their signs are arbitrary, so the file's differ from PyTorch's."""
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(Apply(lambda x: linalg.svd(x)[0]), torch.randn(8, 4, 4), tmp_path / "m.onnx")


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample_of_a_volume_matches_pytorch(tmp_path, padding, align_corners):
    def sample(x):
        return F.grid_sample(x, x.permute(0, 2, 3, 4, 1), padding_mode=padding, align_corners=align_corners)

    convert_right(tmp_path, sample, [(2, 3, 4, 5, 3), (1, 3, 2, 7, 3)], {"x": {0: "batch", 2: "depth", 3: "height"}})


@pytest.mark.parametrize(
    ("pool", "shapes"),
    [
        (F.fractional_max_pool2d, [(2, 3, 9, 9), (2, 3, 14, 9)]),
        (F.fractional_max_pool3d, [(2, 3, 9, 9, 8), (2, 3, 14, 9, 8)]),
    ],
    ids=["2d", "3d"],
)
def test_fractional_max_pooling_matches_pytorch(tmp_path, pool, shapes):
    spatial_rank = len(shapes[0]) - 2
    samples = torch.rand(2, 3, spatial_rank)
    model = Apply(lambda x: pool(x, 2, output_size=4, return_indices=True, _random_samples=samples))
    convert_right(tmp_path, model, shapes, {"x": {2: "height"}})


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.GRU(3, 4, 2, bidirectional=True)

    def forward(self, x, lengths):
        packed, last = self.layers(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return *rnn.pad_packed_sequence(packed, padding_value=-1), last


def test_packed_sequences_match_at_other_lengths(tmp_path):
    model = Packing()
    dynamic = {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}}
    example = (torch.randn(5, 3, 3), torch.tensor([2, 5, 3]))
    result = torchferry.convert(model, example, tmp_path / "m.onnx", dynamic=dynamic)
    assert_matches(result.files[0], model, torch.randn(9, 4, 3), torch.tensor([1, 7, 4, 6]))


@pytest.mark.parametrize(("file_name", "options"), [("m.onnx", {"opset": 11}), ("m.pb", {}), ("m.tflite", {})])
def test_one_decomposition_serves_every_target(tmp_path, file_name, options):
    model = Apply(lambda x: (fft.rfft2(x).abs(), x.cumprod(1), linalg.inv(x.tanh() + 5 * torch.eye(4))))
    path = tmp_path / file_name
    result = torchferry.convert(model, torch.randn(2, 4, 4), path, dynamic={"x": {0: "batch"}}, **options)
    assert_loaded_matches(result.files[0], model, [(3, 4, 4)])


def test_cross_entropy_honours_its_options(tmp_path):
    cross_entropy = nn.functional.cross_entropy
    weight = torch.tensor([0.5, 1, 2])

    def losses(x):
        classes = x.argmin(1)
        return [
            cross_entropy(x, classes, reduction="none"),
            cross_entropy(x, classes, weight, ignore_index=1, label_smoothing=0.2),
            cross_entropy(x, x.flip(1).softmax(1), weight, label_smoothing=0.2),
            cross_entropy(x[0, :, 0], classes[0, 0], weight, reduction="sum"),
        ]

    convert_right(tmp_path, losses, [(2, 3, 8), (5, 3, 8)], {"x": {0: "batch"}})


def test_ctc_loss_scores_a_transcript_for_any_number_of_frames(tmp_path):
    ctc_loss = nn.functional.ctc_loss
    padded = torch.tensor([[1, 1, 2], [3, 0, 0]])
    joined = torch.tensor([1, 1, 2, 3])
    label_counts = torch.tensor([3, 1])

    def losses(x):
        log_probabilities = x.log_softmax(2)
        frame_counts = x.shape[0] - torch.tensor([0, 1])
        return [
            ctc_loss(log_probabilities, padded, frame_counts, label_counts, reduction="none", zero_infinity=True),
            ctc_loss(log_probabilities, joined, frame_counts, label_counts, blank=4, zero_infinity=True),
            ctc_loss(log_probabilities, padded, frame_counts, label_counts * 0, reduction="sum"),
        ]

    # Three frames are too few for "1 1 2", which needs a blank between its ones.
    convert_right(tmp_path, losses, [(6, 2, 5), (3, 2, 5), (11, 2, 5)], {"x": {0: "frames"}})


def test_covariance_and_batch_statistics_take_any_number_of_observations(tmp_path):
    def statistics(x):
        repeats = torch.arange(x.shape[0]) % 3 + 1
        return [
            torch.cov(x.T),
            torch.cov(x[:, 0], correction=0, fweights=repeats),
            torch.cov(x.T, fweights=repeats, aweights=x[:, 1].sigmoid()),
            *torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5),
        ]

    convert_right(tmp_path, statistics, [(5, 3), (9, 3)], {"x": {0: "observations"}})


def test_cholesky_ex_says_where_a_matrix_is_not_positive_definite(tmp_path):
    model = Apply(lambda x: (*linalg.cholesky_ex(x + x.mT), *linalg.cholesky_ex(x + x.mT, upper=True)))
    example = torch.randn(3, 4, 4) + 9 * torch.eye(4)
    result = torchferry.convert(model, example, tmp_path / "m.onnx")
    example[0, 0, 0] = -1
    example[1, 2, 2] = -1
    assert_matches(result.files[0], model, example)
