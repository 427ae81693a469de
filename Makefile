PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: demo test lint stress bench peers

demo: .venv/.installed
	$(BIN)/onecopy compare $(if $(DATA),"$(DATA)")

test: lint
	$(BIN)/pytest -n 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stress: .venv/.installed-dev
	ONECOPY_STRESS=1 $(BIN)/pytest tests/faults --timeout 0

# Every figure of docs/benchmarks.md. A missed target is reported, and does not stop the rest.
bench: .venv/.installed-dev
	@test -d "$(DATA)" || { echo "Name a folder of photos: make bench DATA=FOLDER"; exit 2; }
	-$(BIN)/onecopy compare "$(DATA)"
	-$(BIN)/python benchmarks/store.py
	-$(if $(wildcard .venv-peers/.installed),$(PEERS),$(BIN))/python benchmarks/loader.py "$(DATA)" --plot docs/loader.png
	-$(if $(wildcard .venv-peers/.installed),$(PEERS),$(BIN))/python benchmarks/kernels.py "$(DATA)"
	-$(BIN)/python benchmarks/fidelity.py "$(DATA)"
	-$(BIN)/python benchmarks/accuracy.py "$(DATA)"
	-$(BIN)/python benchmarks/fill.py "$(DATA)" --disk "$(DISK)" --network "$(NETWORK)"
	-$(BIN)/python benchmarks/metadata.py
	-$(BIN)/python benchmarks/situation_b.py
	-$(BIN)/python benchmarks/cluster.py
	-$(BIN)/python benchmarks/diagnostics.py
	-$(BIN)/python benchmarks/memory_chart.py

# FFCV compiles against libopencv-dev and libturbojpeg0-dev, and brings a second OpenCV wheel.
peers:
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --editable ".[plot]" numba ffcv turboloader nvidia-dali-cuda130 kornia-rs
	$(PEERS)/pip uninstall --quiet --yes opencv-python opencv-python-headless
	$(PEERS)/pip install --quiet opencv-python-headless
	touch .venv-peers/.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
