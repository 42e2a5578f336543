PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo caffe2 test lint

demo: .venv/.demo
	$(BIN)/torchferry convert timm:resnet18.a1_in1k --dynamic x=batch,_,height,width -o out/resnet18.onnx

caffe2: .venv/.test
	$(BIN)/torchferry doctor --install caffe2

test: .venv/.test
	$(BIN)/pytest -q -n 2 --dist loadgroup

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

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[netron,tensorflow,torchvision,timm,transformers,dev]'
	touch $@
