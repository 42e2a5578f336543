"""Models that take derivatives in `forward`, or call `vmap`. Each file is compared with PyTorch at several sizes."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Apply, assert_matches, convert_right, op_types, run_file, skip_up_to
from torch import func, nn
from torch.autograd.functional import hessian, jacobian

import torchferry

BATCH = {"x": {0: "batch"}}
ROWS = [(3, 4), (1, 4), (6, 4)]
IMAGES = [(2, 4, 9, 8), (1, 4, 12, 11), (3, 4, 8, 13)]


def slopes(x, *functions):
    """The gradient at `x` through each function, with a sine after it so that no two elements weigh the same."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return [torch.autograd.grad(function(x).sin().sum(), x)[0] for function in functions]


def perceptron():
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Softplus(), nn.Linear(5, 4), nn.Tanh())


def test_the_backward_pass_freezes_no_size(tmp_path):
    def written_in_place(x):
        y = x.new_zeros(x.shape[0], 6)
        y[:, 1:5] = x
        copy = y.T.contiguous().add_(1)  # At a batch of 1, this is no copy.
        return copy.T * y

    def model(x):
        return slopes(
            x,
            lambda x: x.mean(0) * x.shape[0],
            lambda x: x.T.reshape(-1)[1:],
            lambda x: x[x[:, 0] > 0],
            lambda x: F.embedding(x.argmax(0), x),
            lambda x: F.cross_entropy(x, x.argmin(1)),
            lambda x: torch.cdist(x, x + 1, p=1) + F.softshrink(x).sum(),
            lambda x: x.clone().unsqueeze_(0) * F.one_hot(x.argmax(1), 4),
            written_in_place,
        )

    assert not convert_right(tmp_path, model, ROWS, BATCH).valid_for


LAYERS = {
    "convolutions": lambda: [
        nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.BatchNorm2d(6), nn.SiLU(inplace=True)),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        nn.Conv2d(4, 2, 2, padding=1, dilation=2, padding_mode="reflect"),
    ],
    "pooling": lambda: [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 2)),
    ],
    "upsampling": lambda: [
        nn.Upsample(scale_factor=1.1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample((5, 7), mode="bicubic", align_corners=True),
    ],
    "attention": lambda: [Apply(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True))],
    "sampling": lambda: [Apply(lambda x: F.grid_sample(x, x[:, :2, :2, :2].movedim(1, 3) / 2, align_corners=True))],
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_of_layers(tmp_path, name):
    if name == "attention":
        skip_up_to("torch", "2.11")  # Its attention takes the batch as a plain number.
    model = Apply(lambda x, layers: slopes(x, *layers), layers=nn.ModuleList(LAYERS[name]()))
    convert_right(tmp_path, model, IMAGES, IMAGE)


def test_second_order_and_jacobians(tmp_path):
    skip_up_to("torch", "2.11")  # Its Jacobians take plain sizes.

    def model(x, net):
        second = slopes(x, lambda x: torch.autograd.grad(net(x).sum(), x, create_graph=True)[0])
        looped = jacobian(lambda v: net(v).sum(0), x)
        return second, looped, jacobian(net, x, vectorize=True)

    convert_right(tmp_path, Apply(model, net=perceptron()), ROWS, BATCH)


def test_function_transforms(tmp_path):
    skip_up_to("torch", "2.11")  # Its Jacobians take plain sizes.

    def model(x, net):
        def step(row):
            return net(torch.cat([row[2:], row[row.argsort()[:2]]]))

        return func.vmap(func.jacrev(step))(x), func.vmap(func.jacfwd(net))(x), func.grad(lambda v: net(v).sum())(x)

    convert_right(tmp_path, Apply(model, net=perceptron()), ROWS, BATCH)


def test_vmap_of_layers_keeps_the_batch_dynamic(tmp_path):
    def model(x, net):
        own_kernels = torch.vmap(lambda image: F.conv2d(image, image[None, :, :2, :2]))(x)
        return own_kernels, torch.vmap(net)(x)

    net = nn.Sequential(nn.Conv2d(4, 2, 3), nn.MaxPool2d(2))
    assert not convert_right(tmp_path, Apply(model, net=net), [(2, 4, 6, 6), (5, 4, 6, 6)], BATCH).valid_for


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.rows = x.shape[0]
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad / ctx.rows + grad.shape[0]


class Explained(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = perceptron()
        self.net[2].register_full_backward_hook(lambda _, __, grads: self.seen.append(grads[0]))
        self.seen = []

    def forward(self, x):
        self.seen = []
        self.zero_grad()
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            hidden = Reverse.apply(x)
            hidden.register_hook(self.seen.append)
            self.net(hidden)[:, 0].sum().backward()
        return x.grad, self.net[0].weight.grad, self.seen


def test_hooks_and_custom_functions_leave_the_model_as_it_was(tmp_path):
    model = Explained()
    earlier_grad = model.net[0].bias.grad = torch.ones(5)
    result = torchferry.convert(model, torch.randn(3, 4), tmp_path / "model.onnx", dynamic=BATCH)
    assert not result.warnings
    assert model.net[0].weight.grad is None
    assert model.net[0].bias.grad is earlier_grad
    assert earlier_grad.tolist() == [1] * 5
    assert_matches(result.files[0], model, torch.randn(7, 4))


def test_a_gradient_that_adds_up_over_calls_is_reported_as_state(tmp_path):
    def model(x, net):
        with torch.enable_grad():
            net(x).sum().backward()
        return net.weight.grad

    result = torchferry.convert(Apply(model, net=nn.Linear(4, 2)), torch.randn(3, 4), tmp_path / "model.onnx")
    assert any("keeps state" in warning for warning in result.warnings)


def test_a_model_that_leaves_autograd_to_its_caller(tmp_path):
    model = Apply(lambda x: torch.autograd.grad(x.sin().sum(), x)[0])
    result = torchferry.convert(model, torch.randn(3, 4), tmp_path / "model.onnx", dynamic=BATCH)
    x = torch.randn(5, 4)
    torch.testing.assert_close(torch.from_numpy(run_file(result.files[0], x)[0]), x.cos())


def test_gradients_on_another_path_and_through_a_branch(tmp_path):
    def model(x, block):
        return slopes(x, block)[0] if x.shape[0] > 3 else x * 2

    block = Apply(lambda x: x.tanh() if x.shape[0] > 5 else x.sigmoid())
    convert_right(tmp_path, Apply(model, block=block), [*ROWS, (4, 4)], BATCH)


def test_a_gradient_within_each_iteration_is_a_loop(tmp_path):
    def descend(x):
        for _ in range(x.shape[0]):
            x = x - 0.1 * slopes(x, torch.cos)[0]
        return x

    assert "Loop" in op_types(convert_right(tmp_path, descend, ROWS, BATCH).files[0])


def test_a_gradient_through_a_loop_of_dynamic_length_is_refused(tmp_path):
    def recur(x):
        state = x[0]
        for index in range(x.shape[0]):
            state = (state + x[index]).tanh()
        return state

    with pytest.raises(torchferry.ConversionError, match="a gradient can flow"):
        convert_right(tmp_path, lambda x: slopes(x, recur), ROWS, BATCH)


def test_a_dynamic_size_of_one_that_broadcasts_sums_the_gradient(tmp_path):
    shapes = [(3, 3), (1, 4), (4, 1), (1, 1)]
    convert_right(tmp_path, lambda x: slopes(x, lambda x: x.sum(1) * x.sum(0)), shapes, {"x": {0: "rows", 1: "cols"}})


def test_a_broadcast_that_autograd_rules_out_is_not_reported_as_a_limit(tmp_path):
    def products(x):
        return x.sum(0)[:, None, None] @ x.sum(1)[:, None, None]

    with pytest.raises(torchferry.ConversionError, match="The model runs at"):
        convert_right(tmp_path, lambda x: slopes(x, products), [(3, 3)], {"x": {0: "rows", 1: "cols"}})


def test_jacobians_of_dynamic_size(tmp_path):
    skip_up_to("torch", "2.11")  # Its Jacobians take plain sizes.

    def model(x, net):
        by_both = jacobian(lambda a, _unused: (net(a), a.sum()), (x, x[0]))
        forward = jacobian(net, x, vectorize=True, strategy="forward-mode")
        return by_both, forward, hessian(lambda v: net(v).square().sum(), x), torch.vmap(net, chunk_size=2)(x)

    convert_right(tmp_path, Apply(model, net=perceptron()), ROWS, BATCH)


def test_second_order_through_convolutions_and_norms(tmp_path):
    def model(x, net):
        return slopes(x, lambda x: torch.autograd.grad(net(x).abs().sin().sum(), x, create_graph=True)[0])

    net = nn.Sequential(nn.Conv2d(4, 2, 3, 2), nn.BatchNorm2d(2), nn.GELU("tanh"), nn.MaxPool2d(2), nn.GroupNorm(1, 2))
    convert_right(tmp_path, Apply(model, net=net), IMAGES, IMAGE)


def test_gradients_of_geometry_and_statistics(tmp_path):
    def pair_distances(x):
        first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
        return (x[first] - x[second]).norm(dim=1)

    def model(x):
        return slopes(
            x,
            pair_distances,
            lambda x: x.std(0),
            lambda x: x.view(-1, 2, 2).det(),
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho").square()),
        )

    convert_right(tmp_path, model, [(3, 4), (2, 4), (6, 4)], BATCH)


def test_vmap_of_gradients_through_indexing(tmp_path):
    def energy(x):
        order = x[:, 0].argsort()
        moved = torch.zeros_like(x).index_add(0, order, x.index_select(0, order.flip(0)))
        return (moved.diagonal() * F.pad(x[None], (1, 1), "circular").sum()).sin().sum()

    convert_right(tmp_path, func.vmap(func.grad(energy)), [(2, 3, 4), (1, 3, 4), (5, 3, 4)], BATCH)


def test_an_input_that_requires_a_gradient_gets_one(tmp_path):
    def model(x, net):
        with torch.enable_grad():
            y = net(x)
            y.sum().backward()
        return y, x.grad

    net = nn.Linear(4, 1)
    example = torch.randn(3, 4, requires_grad=True)
    result = torchferry.convert(Apply(model, net=net), example, tmp_path / "model.onnx", dynamic=BATCH)
    assert example.grad is None
    _, slope = run_file(result.files[0], torch.randn(5, 4))
    torch.testing.assert_close(torch.from_numpy(slope), net.weight.detach().expand(5, 4))


def test_a_refusal_in_the_backward_pass_names_the_forward_line(tmp_path):
    def products(x):
        running = x.cumprod(0)
        return running + 1

    with pytest.raises(torchferry.ConversionError, match=r"(?s)running = x.cumprod\(0\).*--dynamic"):
        convert_right(tmp_path, lambda x: slopes(x, products), ROWS, BATCH)


def test_the_gradient_at_a_kink_is_that_of_pytorch(tmp_path):
    def model(x):
        return slopes(x, F.relu6, F.hardtanh, F.hardswish, F.hardsigmoid, lambda x: x.clamp(-1, 1))

    result = convert_right(tmp_path, model, ROWS, BATCH)
    assert_matches(result.files[0], Apply(model), torch.tensor([[0.0, 1, -1, 6], [3, -3, 0, 2]]))
