"""`--stateful` finds each kind of state, and its file gives what the model gives over many calls."""

from collections import deque

import numpy as np
import onnxruntime
import pytest
import torch
from stateful_models import BATCH, Host, convert_and_compare, make_recurrent, state_names

import torchferry

SAME = [2] * 9
VARIED = [2, 1, 3, 2, 1, 1, 4, 2]


def delay_line(self, x):
    oldest = self.line[0]
    self.line.append(self.layer(x))
    return x - oldest


def window(self, x):
    self.line.append(self.layer(x))
    self.line = self.line[-3:]
    return sum(self.line) / len(self.line)


def mean_of_line(self, x):
    self.line.append(self.layer(x))
    return torch.stack(list(self.line)).mean(0)


def attention_over_list(self, x):
    self.line.append(self.layer(x))
    keys = torch.cat(self.line)
    return (x @ keys.T).softmax(-1) @ keys / len(self.line)


def long_queue(self, x):
    self.line.append(self.layer(x))
    if len(self.line) > 45:
        x = x + self.line.pop(0)
    return x + sum(self.line)


def ring_by_position(self, x):
    oldest = self.line[self.calls]
    self.line[self.calls] = self.layer(x)
    self.calls += 1
    if self.calls == 3:
        self.calls = 0
    return x + oldest


def ring_by_remainder(self, x):
    oldest = self.line[self.calls % 3]
    self.line[self.calls % 3] = self.layer(x)
    self.calls += 1
    return x + oldest


def ring_in_a_tensor(self, x):
    self.kept[self.calls % 3] = self.layer(x)
    self.calls += 1
    return self.kept.mean(0)


def restart_on_new_size(self, x):
    if self.kept is None or self.kept.shape != x.shape:
        self.kept = torch.zeros_like(x)
    self.kept = self.kept / 2 + x
    return self.kept


def tracks(self, x):
    self.kept = torch.cat([self.kept, x[x[:, 0] > 0]])[-5:]
    return x + self.kept.sum(0)


def clock(self, x):
    self.calls += 0.1
    return x * self.calls if self.calls > 0.7 else x


def alternate(self, x):
    self.kept = "odd" if self.kept == "even" else "even"
    return x if self.kept == "odd" else -x


def previous_array(self, x):
    result = x if self.kept is None else x + torch.from_numpy(self.kept)
    self.kept = x.numpy()
    return result


def steps_in_a_loop(self, x):
    for row in x:
        self.kept = torch.tanh(self.layer(row) + self.kept)
    return self.kept


def zeros(count):
    return [torch.zeros(2, 4) for _ in range(count)]


@pytest.mark.parametrize(
    ("step", "attributes", "batches"),
    [
        (delay_line, {"line": deque([torch.zeros(2, 4)] * 3, maxlen=3)}, SAME),
        (window, {"line": []}, SAME),
        (mean_of_line, {"line": deque(maxlen=3)}, SAME),
        (mean_of_line, {"line": deque(maxlen=50)}, SAME * 7),
        (attention_over_list, {"line": []}, VARIED),
        (long_queue, {"line": []}, SAME * 6),
        (ring_by_position, {"line": zeros(3), "calls": 0}, SAME),
        (ring_by_remainder, {"line": zeros(3), "calls": 0}, SAME),
        (ring_in_a_tensor, {"kept": torch.zeros(3, 2, 4), "calls": 0}, SAME),
        (restart_on_new_size, {"kept": None}, VARIED),
        (tracks, {"kept": torch.zeros(0, 4)}, SAME),
        (tracks, {"kept": torch.tensor([])}, SAME),
        (clock, {"calls": 0.0}, SAME),
        (alternate, {"kept": "even"}, SAME),
        (previous_array, {"kept": None}, SAME),
        (steps_in_a_loop, {"kept": torch.zeros(4)}, VARIED),
    ],
)
def test_each_kind_of_state_is_carried(tmp_path, step, attributes, batches):
    assert convert_and_compare(tmp_path, Host(step, **attributes), batches).state


def test_a_program_needs_only_the_pairs_and_the_first_values(tmp_path):
    model = make_recurrent()
    path = tmp_path / "m.onnx"
    result = torchferry.convert(model, torch.randn(2, 4), path, dynamic=BATCH, stateful=True)
    assert model.hidden is None and model.calls == 0
    assert result.files == [str(path), f"{path}.state.npz"]
    assert [port["name"] for port in result.inputs] == ["x", *state_names(result)]
    assert sorted(state_names(result)) == ["state_calls", "state_hidden"]

    state = dict(np.load(f"{path}.state.npz"))
    assert state["state_hidden"].size == 0
    session = onnxruntime.InferenceSession(str(path))
    for _ in range(6):
        x = torch.randn(3, 4)
        output, *next_state = session.run(None, {"x": x.numpy(), **state})
        state = dict(zip(state_names(result), next_state, strict=True))
        np.testing.assert_allclose(output, model(x).detach().numpy(), atol=1e-5)


def test_counters_that_always_agree_are_one_input(tmp_path):
    result = convert_and_compare(tmp_path, torch.nn.Sequential(*[make_recurrent() for _ in range(8)]), SAME)
    assert len(result.state) == 8 + 1


def test_counters_that_part_on_a_late_call_stay_apart(tmp_path):
    def step(self, x):
        self.calls += 1
        self.other += 2 if self.calls == 50 else 1
        return x * (self.other - self.calls + 1)

    convert_and_compare(tmp_path, Host(step, calls=0, other=0), [2] * 52)


@pytest.mark.parametrize("to", ["tflite", pytest.param("tf", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("dynamic", [BATCH, None])
def test_other_targets_carry_state(tmp_path, to, dynamic):
    result = convert_and_compare(tmp_path, make_recurrent(), SAME, to=to, dynamic=dynamic)
    assert result.files[1] == f"{result.files[0]}.state.npz"


def late_reference(self, x):
    self.calls += 1
    if self.calls == 300:
        self.kept = self.layer(x)
    return x - self.kept if self.calls > 300 else x


def late_attribute(self, x):
    self.calls += 1
    if self.calls >= 300:
        self.total = getattr(self, "total", 0) + x
        return self.total
    return x


def late_flag(self, x):
    self.calls += 1
    result = 2 * x if self.kept else x
    if self.calls == 300:
        self.kept = True
    return result


@pytest.mark.parametrize(("step", "calls"), [(late_reference, 0), (late_attribute, torch.tensor(0)), (late_flag, 0)])
def test_state_that_appears_on_a_late_call_is_found(tmp_path, step, calls):
    result = convert_and_compare(tmp_path, Host(step, calls=calls, kept=None), [2] * 304)
    assert len(result.state) == 2
    assert {"call 299", "call 300", "call 301"} <= {check["probe"] for check in result.checks}


def test_a_late_write_that_only_a_forced_path_reads_is_state(tmp_path):
    def step(self, x):
        self.calls += 1
        if self.calls == 300:
            self.gain = torch.full((4,), 2.0)
        return x * self.gain if x.sum() == 123 else x

    result = convert_and_compare(tmp_path, Host(step, calls=0, gain=torch.ones(4)), SAME)
    assert "state_gain" in state_names(result)


def test_a_guard_after_a_million_calls_is_crossed(tmp_path):
    def step(self, x):
        self.calls += 1
        return self.layer(x) if self.calls > 10**6 else x

    result = convert_and_compare(tmp_path, Host(step, calls=0), SAME)
    assert {"call 1000000", "call 1000001"} <= {check["probe"] for check in result.checks}


def test_caches_logs_and_tallies_are_no_state(tmp_path):
    def step(self, x):
        size = x.shape[0]
        if size not in self.cache:
            self.misses += 1
            self.cache[size] = torch.arange(size)[:, None].float()
        self.attention = x.softmax(-1)
        self.log.append(x)
        result = self.attention + self.cache[size] + self.previous
        self.previous = x.mean(0)
        if self.is_first:
            self.is_first = False
            return 2 * result
        return result

    model = Host(step, cache={}, misses=0, attention=None, log=[], previous=torch.zeros(4), is_first=True)
    assert state_names(convert_and_compare(tmp_path, model, VARIED)) == ["state_previous", "state_form"]


def test_a_model_without_state_gets_an_empty_state_file(tmp_path):
    result = convert_and_compare(tmp_path, Host(lambda self, x: self.layer(x)), SAME)
    assert result.state == []
    assert dict(np.load(result.files[1])) == {}


def test_arguments_that_are_changed_are_state(tmp_path):
    def step(self, x, hidden, cache):
        x.relu_()
        hidden.copy_(torch.tanh(self.layer(x) + hidden))
        cache["seen"] = torch.cat([cache["seen"], hidden]) if cache else hidden.clone()
        return cache["seen"].sum(0)

    cache = {}
    result = convert_and_compare(tmp_path, Host(step), SAME, caches=(torch.zeros(2, 4), cache))
    assert len(result.state) == 2 and "x" not in state_names(result)
    assert cache == {}


@pytest.mark.sweep
def test_a_cache_of_transformers_is_carried(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, sliding_window=8,
    )  # fmt: skip
    model = transformers.MistralForCausalLM(config).eval()
    chunks = [torch.randint(0, 50, (1, length)) for length in (5, 1, 1, 3, 1, 1)]
    cache = transformers.DynamicCache(config=config)
    example = {"input_ids": chunks[0], "past_key_values": cache}
    torchferry.convert(model, example, tmp_path / "m.onnx", dynamic={"input_ids": {1: "new"}}, stateful=True)
    with torchferry.load(tmp_path / "m.onnx") as loaded, torch.no_grad():
        for ids in chunks:
            expected = model(ids, past_key_values=cache).logits
            np.testing.assert_allclose(loaded(ids)["logits"], expected.numpy(), atol=1e-5)


def iterator(self, x):
    return x * next(self.kept)


def shared_memory(self, x):
    self.kept += x
    result = x + self.kept if self.other is None else self.other * 1
    self.kept = self.other = self.kept * 1
    return result


def pairs(self, x):
    self.kept.append((x, -x))
    return self.kept[0][1]


@pytest.mark.parametrize(
    ("step", "kept", "cause"),
    [
        (iterator, iter([1, 2, 3] * 99), "cannot carry"),
        (shared_memory, torch.zeros(2, 4), "sharing"),
        (pairs, [], "forms"),
    ],
)
def test_state_that_no_file_can_carry_is_refused(tmp_path, step, kept, cause):
    with pytest.raises(torchferry.ConversionError, match=cause) as refusal:
        torchferry.convert(Host(step, kept=kept, other=None), torch.randn(2, 4), tmp_path / "m.onnx", stateful=True)
    assert "`self.kept`" in refusal.value.message
    assert not list(tmp_path.iterdir())


def test_without_the_option_the_warning_names_the_state_and_the_option(tmp_path):
    result = torchferry.convert(make_recurrent(), torch.randn(2, 4), tmp_path / "m.onnx")
    [warning] = result.warnings
    assert "`self.hidden`" in warning and "--stateful" in warning
    assert result.state == [] and len(result.files) == 1
