PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup

.PHONY: demo caffe2 test test-all lint

demo: .venv/.demo
	$(BIN)/torchferry convert timm:resnet18.a1_in1k --dynamic x=batch,_,height,width -o out/resnet18.onnx

# This is the first half of `torchferry doctor --install caffe2`. It needs only a few small packages, which have a
# folder of their own, so `make -j2 caffe2 lint` builds Caffe2's environment while pip is still installing torch.
caffe2: .venv/.doctor
	PYTHONPATH=src:.venv/doctor $(BIN)/python -S -c "from torchferry.core.diagnostics import Diagnostics; \
		from torchferry.jobs.doctor import diagnosis; diagnosis.install('caffe2', Diagnostics())"

test: .venv/.test
	$(PYTEST) -m 'not sweep'

test-all: .venv/.test
	$(PYTEST)
	$(BIN)/python benchmarks/zoo.py --jobs 2
	$(BIN)/python benchmarks/opinfo.py --jobs 2
	$(BIN)/python benchmarks/node_tests.py --jobs 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[timm]'
	touch $@

.venv/.doctor: | $(BIN)/pip
	$(BIN)/pip install -q --upgrade --target .venv/doctor packaging platformdirs
	touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[netron,tensorflow,torchvision,timm,transformers,dev]'
	touch $@
