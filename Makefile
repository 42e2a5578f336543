PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv/floors
EXTRAS := batch,ncnn,netron,opencv,openvino,tensorflow,torchvision,timm,transformers,dev
PYTEST_FLAGS := -q -n 2 --dist loadgroup
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)

.PHONY: demo runtimes caffe2 web test test-all test-floors lint

demo: .venv/.demo
	$(BIN)/torchferry convert timm:resnet18.a1_in1k --dynamic x=batch,_,height,width -o out/resnet18.onnx

# The runtimes that cannot live in .venv. Without one, its tests are skipped.
runtimes: caffe2 web .venv/opencv4

# This is the first half of `torchferry doctor --install NAME`. It needs only a few small packages, which have a
# folder of their own, so `make -j2 runtimes lint` builds these environments while pip is still installing torch.
caffe2 web: .venv/.doctor
	PYTHONPATH=src:.venv/doctor $(BIN)/python -S -c "from torchferry.core.diagnostics import Diagnostics; \
		from torchferry.jobs.doctor import diagnosis; diagnosis.install('$@', Diagnostics())"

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

# Files for OpenCV are verified in release 5, and the tests run them in release 4 as well.
.venv/opencv4: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --target $@ 'opencv-python-headless<5'

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[$(EXTRAS)]'
	touch $@

# The oldest packages have wheels only for the oldest Python that we support. OpenCV asks for NumPy 2, but runs with
# our floor too, which the override keeps.
.venv/.floors: pyproject.toml .ci/floors.py | $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --clear --python 3.11 $(FLOORS)
	$(BIN)/python .ci/floors.py > $(FLOORS)/pins.txt
	grep ^numpy $(FLOORS)/pins.txt > $(FLOORS)/overrides.txt
	$(BIN)/uv pip install -q --python $(FLOORS) --constraints $(FLOORS)/pins.txt --overrides $(FLOORS)/overrides.txt \
		-e '.[$(EXTRAS)]'
	touch $@
