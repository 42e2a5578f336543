PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv/floors
EXTRAS := netron,tensorflow,torchvision,timm,transformers,dev
PYTEST_FLAGS := -q -n 2 --dist loadgroup
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)

.PHONY: demo caffe2 test test-all test-floors lint

demo: .venv/.demo
	$(BIN)/torchferry convert timm:resnet18.a1_in1k --dynamic x=batch,_,height,width -o out/resnet18.onnx

# This is the first half of `torchferry doctor --install caffe2`. It needs only a few small packages, which have a
# folder of their own, so `make -j2 caffe2 lint` builds Caffe2's environment while pip is still installing torch.
caffe2: .venv/.doctor
	PYTHONPATH=src:.venv/doctor $(BIN)/python -S -c "from torchferry.core.diagnostics import Diagnostics; \
		from torchferry.jobs.doctor import diagnosis; diagnosis.install('caffe2', Diagnostics())"

test: .venv/.test
	$(PYTEST) -m 'not sweep'

test-all: .venv/.test test-floors
	$(PYTEST)
	$(BIN)/python benchmarks/zoo.py --jobs 2
	$(BIN)/python benchmarks/opinfo.py --jobs 2
	$(BIN)/python benchmarks/node_tests.py --jobs 2

# The quick tests again, with every dependency at the lowest version that pyproject.toml allows.
test-floors: .venv/.floors
	$(FLOORS)/bin/pytest $(PYTEST_FLAGS) -m 'not sweep'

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
	$(BIN)/pip install -q --no-compile -e '.[$(EXTRAS)]'
	touch $@

# The oldest packages have wheels only for the oldest Python that we support.
.venv/.floors: pyproject.toml .ci/floors.py | $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --clear --python 3.11 $(FLOORS)
	$(BIN)/python .ci/floors.py > $(FLOORS)/pins.txt
	$(BIN)/uv pip install -q --python $(FLOORS) --constraints $(FLOORS)/pins.txt -e '.[$(EXTRAS)]'
	touch $@
