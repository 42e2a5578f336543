"""Sparse tensors are traced as their indices and values, for any number of nodes and edges."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, limits, op_types

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")

GRAPH = {"x": {0: "nodes"}, "edges": {1: "edges"}, "weight": {0: "edges"}}


class Network(torch.nn.Module):
    """Gives a function the features and a sparse adjacency matrix, in which some edges repeat."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, edges, weight):
        adjacency = torch.sparse_coo_tensor(edges, weight * 1, (x.shape[0], x.shape[0]))
        return self.function(adjacency, x)


def graph(nodes, edges):
    return torch.randn(nodes, 3), torch.randint(0, nodes, (2, edges)), torch.randn(edges)


def dense(*tensors):
    return [tensor.to_dense() for tensor in tensors]


def products(a, x):
    csr = a.to_sparse_csr()
    batch = torch.sparse_coo_tensor(F.pad(a._indices(), (0, 0, 1, 0)), a._values(), (2, *a.shape))
    return [
        torch.sparse.mm(a, x),
        a.t() @ x[:, 0],
        x.t() @ a,
        csr @ x,
        torch.sparse.addmm(x, a, x, beta=2, alpha=3),
        F.linear(x.t(), csr),
        torch.bmm(batch, torch.stack([x, x])),
        torch.sparse.sampled_addmm(csr, x, x.t(), beta=0.5).values(),
        *(torch.sparse.mm(csr, x, reduce) for reduce in ("mean", "amax")),
    ]


def sparse_products(a, x):
    square = torch.sparse.mm(a, a).coalesce()
    return [square.indices(), square.values(), *dense(a * a.t())]


def arithmetic(a, x):
    mixed = (x @ x.t()).add_(a)
    return [mixed, *dense(a * 2 - a.t() / 3, a * x[:, :1], a.relu(), (-a).double(), mixed.sparse_mask(a.coalesce()))]


def reductions(a, x):
    hybrid = torch.sparse_coo_tensor(a._indices(), x[a._indices()[0]], (*a.shape, 3))
    degrees = torch.sparse.sum(a, 1)
    softmaxes = [torch.sparse.softmax(a, 1), torch.sparse.log_softmax(hybrid, 0), torch.sparse.softmax(hybrid, 2)]
    return [a.sum(), degrees.values(), *dense(degrees, hybrid.sum((0, 2)), *softmaxes)]


def layouts(a, x):
    csr = a.to_sparse_csr()
    csc = a.to_sparse_csc()
    rebuilt = torch.sparse_csr_tensor(csr.crow_indices(), csr.col_indices(), csr.values() * 2, a.shape)
    positive = x.relu().to_sparse()
    stored = [csr.crow_indices(), csc.row_indices(), csc.values(), positive.indices(), x * csr._nnz()]
    return [*stored, *dense(rebuilt.t(), rebuilt.to_sparse_coo())]


def segments(a, x):
    rows, columns = a.coalesce().indices()
    offsets = torch._convert_indices_from_coo_to_csr(rows, x.shape[0])
    return [
        torch._convert_indices_from_csr_to_coo(offsets, columns),
        torch.segment_reduce(x[columns], "max", offsets=offsets).exp(),
        torch.segment_reduce(x[columns], "mean", lengths=offsets[1:] - offsets[:-1], initial=2),
    ]


def picks(a, x):
    nodes = x.argmax(0)  # These may repeat.
    constant = torch.eye(3).to_sparse()
    hybrid = torch.sparse_coo_tensor(a._indices(), x[a._indices()[0]], (*a.shape, 3))
    subgraph = a.index_select(0, nodes).index_select(-1, nodes)
    return [subgraph @ x[nodes], *dense(constant.index_select(0, x.argmax(1)), hybrid.index_select(2, x.argmax(1)))]


def joins(a, x):
    batch = torch.stack([a, a.t()])
    return [
        torch.bmm(batch, torch.stack([x, x])),
        batch[1] @ x,
        a[-1][0],
        *dense(torch.cat([a, x.to_sparse()], 1), a.unsqueeze(1)),
    ]


def writes(a, x):
    before = a @ x
    a._values().mul_(2)
    coalesced = a if a.is_coalesced() else a.coalesce()
    coalesced.values().add_(1)
    return before, coalesced @ x


def old_constructors(a, x):
    inferred = torch.sparse_coo_tensor(a._indices(), a._values())
    return dense(inferred, torch.sparse.FloatTensor(a._indices(), a._values(), a.shape))


@pytest.mark.parametrize(
    "function",
    [products, sparse_products, arithmetic, reductions, layouts, segments, picks, joins, writes, old_constructors],
)
def test_sparse_operators_match_on_other_graphs(tmp_path, function):
    model = Network(function)
    result = torchferry.convert(model, graph(6, 14), tmp_path / "model.onnx", dynamic=GRAPH)
    assert limits(result) == []
    for nodes, edges in [(1, 1), (3, 20), (30, 7)]:
        assert_matches(result.files[0], model, *graph(nodes, edges))


def test_compressed_rows_run_on_tflite(tmp_path):
    model = Network(lambda a, x: a.to_sparse_csr() @ x)
    result = torchferry.convert(model, graph(6, 14), tmp_path / "model.tflite", dynamic=GRAPH)
    inputs = graph(9, 30)
    with torchferry.load(result.files[0]) as loaded:
        torch.testing.assert_close(torch.from_numpy(loaded(*inputs)["output"]), model(*inputs))


def test_compressed_rows_may_be_inputs(tmp_path):
    class Compressed(torch.nn.Module):
        def forward(self, x, offsets, columns):
            size = (offsets.shape[0] - 1, x.shape[0])
            return torch.sparse_csr_tensor(offsets, columns, torch.ones(columns.shape[0]), size) @ x

    example = (torch.randn(5, 3), torch.tensor([0, 2, 2, 7]), torch.tensor([4, 0, 1, 1, 3, 2, 0]))
    dynamic = {"x": {0: "nodes"}, "offsets": {0: "offsets"}, "columns": {0: "edges"}}
    result = torchferry.convert(
        Compressed(), example, tmp_path / "model.onnx", dynamic=dynamic, ranges={"offsets": (2, 99)}
    )
    assert not result.warnings
    other = (torch.randn(2, 3), torch.tensor([0, 0, 1, 1, 3, 3]), torch.tensor([1, 0, 1]))
    assert_matches(result.files[0], Compressed(), *other)


def test_a_constant_matrix_stays_sparse_and_may_get_new_values(tmp_path):
    class Fixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", torch.eye(300).roll(1, 0).to_sparse())

        def forward(self, x):
            weighted = self.matrix.clone()
            weighted.values().copy_(x[:, 0])
            return torch.spmm(self.matrix, x), weighted @ x

    result = torchferry.convert(Fixed(), torch.randn(300, 2), tmp_path / "model.onnx", dynamic={"x": {1: "features"}})
    assert "MatMul" not in op_types(result.files[0])
    assert_matches(result.files[0], Fixed(), torch.randn(300, 5))


def test_paths_that_return_different_sparse_tensors_stay_apart(tmp_path):
    class Scale(torch.nn.Module):
        def forward(self, a):
            a = a.clone()
            if a.shape[0] > 10:
                a._values().mul_(2)
            return a

    scale = Scale()
    model = Network(lambda a, x: scale(a) @ x)
    result = torchferry.convert(model, graph(6, 14), tmp_path / "model.onnx", dynamic=GRAPH)
    for nodes in (4, 20):
        assert_matches(result.files[0], model, *graph(nodes, 9))


def test_a_test_for_no_edges_is_decided_once_self_loops_are_added(tmp_path):
    def with_self_loops(a, x):
        offsets = a.to_sparse_csr().crow_indices()
        nodes = torch.arange(x.shape[0])
        rows = torch.cat([nodes.repeat_interleave(offsets[1:] - offsets[:-1]), nodes])
        return x[rows] if len(rows) > 0 else x

    model = Network(with_self_loops)
    result = torchferry.convert(model, graph(6, 14), tmp_path / "model.onnx", dynamic=GRAPH)
    assert "If" not in op_types(result.files[0])
    assert_matches(result.files[0], model, *graph(9, 5))


def test_edges_of_zeros_and_ones_teach_no_limit(tmp_path):
    x, edges, weight = graph(6, 14)
    model = Network(lambda a, x: a.to_dense())
    result = torchferry.convert(model, (x, edges % 2, weight), tmp_path / "model.onnx", dynamic=GRAPH)
    assert limits(result) == []


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda a, x: (a + a.t())._values(), "_values"),
        (lambda a, x: a.mul_(2).to_dense(), "mul_"),
        (lambda a, x: a.narrow_copy(0, 0, 1).t().to_dense(), "narrow_copy"),
    ],
)
def test_other_operators_are_refused_at_their_line(tmp_path, function, name):
    with pytest.raises(torchferry.ConversionError, match=f"no translation for {name} on this sparse") as refusal:
        torchferry.convert(Network(function), graph(6, 14), tmp_path / "model.onnx", dynamic=GRAPH)
    assert "test_sparse.py" in str(refusal.value)


def test_a_graph_may_have_no_edges(tmp_path):
    model = Network(lambda a, x: [a.to_sparse_csr() @ x, *dense(a @ a, torch.sparse.softmax(a, 1))])
    result = torchferry.convert(model, graph(6, 14), tmp_path / "model.onnx", dynamic=GRAPH)
    assert_matches(result.files[0], model, *graph(4, 0))


def test_a_gradient_may_pass_through_a_sparse_product_of_fixed_size(tmp_path):
    class Saliency(Network):
        @torch.enable_grad()
        def forward(self, x, edges, weight):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x, edges, weight).tanh().sum(), x)[0]

    model = Saliency(torch.sparse.mm)
    result = torchferry.convert(model, graph(6, 14), tmp_path / "model.onnx")
    assert_matches(result.files[0], model, *graph(6, 14))
