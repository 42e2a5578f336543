"""The statements that random programs are made of.

In a template, {a} and {b} are earlier tensors and {v} is a new one. {d} and {e} are axes, and {k} is a small number.
{n} is one of SIZES and {c} one of CONDITIONS. Both are computed from the shape of an earlier tensor {t}.
"""

SIZES = [
    "{t}.size({d})",
    "{t}.size({d}) // 2",
    "({t}.shape[{d}] + {k}) % 3",
    "min({t}.size({d}), {k})",
    "{t}.dim()",
    "x.size(0) * x.size(1) % 5",
    "int({t}.size({d}) * 0.7)",
    "round({t}.size({d}) / 2)",
    "math.ceil({t}.size({d}) * 0.{k})",
    "int(np.float32({t}.size({d})) * np.float32(0.7))",
]
#: The larger numbers are those of `programs.RARE_SHAPES`.
CONDITIONS = [
    "{t}.size({d}) == {k} + 4",
    "x.size(0) == x.size(1)",
    "x.size(0) * x.size(1) == 12 * {k}",
    "x.size(0) * x.size(1) == 19 * 53",
    "x.shape[:2] == (7, 83)",
    "{t}.numel() % 5 == {k}",
    "x.size(1) / x.size(0) > 1.5",
    "x.size(1) * 0.1 == 0.{k}",
    "x.size(0) > {k} and x.size(1) < 3 * {k}",
    "{t}.size({d}) in (3, 11, 83)",
]
_VIEWS = [
    "{v} = {a}.transpose({d}, {e})",
    "{v} = {a}.unsqueeze({d})",
    "{v} = {a}.flatten({d})",
    "{v} = {a}[:, {k}:]",
    "{v} = {a}[..., :{n}]",
    "{v} = {a}[::2]",
    "{v} = {a}[:, -1]",
    "{v} = {a}.reshape(-1, {a}.size({d}))",
    "{v} = {a}.narrow({d}, 0, ({a}.size({d}) + 1) // 2)",
    "{v} = {a}.detach()",
    "{v} = {a}.contiguous()",
    "{v} = {a}[0]",
    "{v} = {a}.diagonal(0, {d}, {e})",
    "{v} = {a}[None].expand({k}, *{a}.shape)",
    "{v} = {a}.chunk(2, {d})[0]",
    "{v} = {a}.unfold({d}, 1, {k})",
    "{v} = {a}.data",
]
_COMPUTATIONS = [
    "{v} = {a} + {b}",
    "{v} = {a} * {b}.mean({d}, keepdim=True)",
    "{v} = {a} - {b}.sum()",
    "{v} = torch.maximum({a}, {b})",
    "{v} = {a}.tanh()",
    "{v} = {a}.clone()",
    "{v} = {a}.softmax({d})",
    "{v} = {a}.cumsum({d})",
    "{v} = {a}.flip({d})",
    "{v} = {a}.roll({n}, {d})",
    "{v} = torch.cat([{a}, {b}], {d})",
    "{v} = {a} / ({n} + 1)",
    "{v} = torch.where({a} > 0.1, {a}, {b})",
    "{v} = F.pad({a}, (0, {n}))",
    "{v} = {a} @ {b}.transpose(-1, -2)",
    "{v} = {a}.amax({d})",
    "{v} = {a} * {n} ** 0.5",
    "{v} = {a} + torch.arange({a}.size(-1)) % {k}",
    "{v} = {a}.new_zeros({n}, 4)",
    "{v} = torch.stack([{a}, {b}], {d})",
    "{v} = {a}.sort({d})[0]",
    "{v} = {a}.repeat_interleave({k}, {d})",
    "{v} = {a}[{a} > 0.1].sum() + {b}",
    "{v} = {a}.tril({k} - 2)",
    "{v} = {a} * int({n} / 2)",
    "{v} = {a} * len({b})",
]
_WRITES = [
    "{a}.add_({b})",
    "{a}.mul_(0.5)",
    "{a}[:, 0] = {b}.mean()",
    "{a}[..., ::2] += 1",
    "{a}.clamp_(min=-0.2)",
    "{a}[-1].zero_()",
    "{a}[{a} < -0.1] = 0.25",
    "{a}.copy_({b})",
    "{a}[:{n}] *= -1",
    "{a}.masked_fill_({b} > 0.3, 2)",
    "{a}.relu_()",
    "{a} -= {b}",
]
_CONTROL_FLOW = [
    "if {n} % 2:\n    {v} = {a} + 1\nelse:\n    {v} = {a} * 2",
    "{v} = {a}\nif {a}.size({d}) > {k}:\n    {v} = {a}.narrow({d}, 0, {k})",
    "{v} = {a}.sin() if {b}.mean() > 0.05 else {a} - 1",
    "if {b}.sum() < 0.3:\n    {a}.neg_()",
    "{v} = {a} * 1\nfor i in range({b}.size({d})):\n    {v} = {v} * 0.5 + {b}.select({d}, i).mean()",
    "{v} = torch.stack([row * row.mean() for row in {a}])",
    "{v} = {a}\nwhile {v}.abs().sum() > 1.1:\n    {v} = {v} * 0.3",
]
_SIZE_TESTS = [
    "{v} = {a} * 2 if {c} else {a} + 1",
    "{v} = {a}\nif {c}:\n    {v} = {v} - 1",
    "flag = {c}\n{v} = {a}.cos() if flag else {a}",
    "if {c}:\n    {a}.add_(1)",
    "{v} = {a} * float({c})",
]
_TEXT = [
    "assert {a}.dim() < 9, f'size {{{n}}}'\nlogging.getLogger('program').info(f'shape {{{a}.shape}}')",
    "logging.getLogger('program').debug('size %d', {n})",
    "{v} = {a} * {{1: 2.0, 5: 3.0}}.get({n}, 0.5)",
    "{v} = {a} * {{(2, 6): 2.0, (19, 53): 3.0}}.get(tuple(x.shape[:2]), 0.5)",
    "logits = {a} * {{'3x5': 2.0, '7x83': 3.0}}.get(f'{{x.size(0)}}x{{x.size(1)}}', 0.5)\n{v} = logits",
    "key = str({a}.size(-1))\nif key not in self.cache:\n    self.cache[key] = torch.arange({a}.size(-1))\n"
    "{v} = {a} + self.cache[key]",
]
_HELPER_OBJECTS = [
    "total = Total({a})\ntotal.add({b}.mean())\n{v} = total.value",
    "total = Total({a})\nfor i in range({b}.size({d})):\n    total.add({b}.select({d}, i).mean())\n{v} = total.value",
    "box = types.SimpleNamespace(value={a}, size={n})\n{v} = box.value + box.size",
    "{v} = torch.as_tensor({a})\n{v}[..., 0] = {k}",
]
_MASKS = [
    "{v} = {a}[{a} > 0.{k}]",
    "{v} = {a}[{a}.flatten(1).sum(1) > {k}]",
    "{v} = {a}.masked_fill(torch.arange({a}.size(-1)) >= {n}, 0)",
    "{v} = {a}.masked_fill({a} < 0, -1e4).softmax({d})",
    "rows = x[x[..., 0] > {k}]\n{v} = rows.T @ rows",
    "{v} = ({a} > {k}).nonzero().float()",
    "rows = {a}[{a} > {k}]\n{v} = rows.max() + {b} if len(rows) else {b} * 0",
]
_EDGE_VALUES = [
    "{v} = ({a} * 10).clamp(min=-60).sigmoid().log()",
    "{v} = {a}.clamp(-1, 1).acos()",
    "{v} = torch.atan2(-{a}.relu(), {a} * 0 - 1)",
    "{v} = F.layer_norm({a}, {a}.shape[-1:])",
    "{v} = F.normalize({a}, dim={d})",
    "{v} = ({a} / {a}.abs().sum({d}, keepdim=True)).nan_to_num()",
]

#: Each list of templates, with how often it is drawn from.
GROUPS = [
    (_VIEWS, 6),
    (_COMPUTATIONS, 6),
    (_WRITES, 4),
    (_CONTROL_FLOW, 2),
    (_SIZE_TESTS, 2),
    (_TEXT, 1),
    (_HELPER_OBJECTS, 1),
    (_MASKS, 1),
    (_EDGE_VALUES, 1),
]
