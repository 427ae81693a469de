PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
KERNELS := build/kernels-built

C_FILES := $(wildcard csrc/*.[ch] fuzz/*.[ch])
FUZZED := $(filter-out csrc/module.c,$(wildcard csrc/*.c)) fuzz/kernels.c fuzz/edits.c
C_OPTIONS := -std=gnu11 -ffp-contract=off -Icsrc
WARNINGS := -Werror -Wall -Wextra -Wshadow -Wstrict-prototypes -Wvla -Wundef -Wconversion -Wno-sign-conversion
SANITIZERS := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv
PYTHON_HEADERS = -isystem $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
# The tests of all that depends on which kernels there are.
PIXEL_TESTS := tests/transforms tests/loader/batching tests/datasets/images tests/migrations/*_images.py
JOBS ?= 2
# It asks for opencv-python, which would overwrite our headless OpenCV. Its other needs are in the dev extra.
ULTRALYTICS := ultralytics==8.4.190

.PHONY: demo kernels test lint lint-c stress bench peers fuzz
.PHONY: test-c test-sanitized test-damaged test-arm test-no-compiler test-installs

demo: .venv/.installed
	$(BIN)/onecopy compare $(if $(DATA),"$(DATA)")

# Builds the C extension in place, if its source has changed.
kernels: $(KERNELS)

$(KERNELS): setup.py $(wildcard csrc/*.[ch])
	rm -rf src/onecopy/transforms/imaging/_kernels.*.so build/lib.*
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	test -f src/onecopy/transforms/imaging/_kernels.*.so
	mkdir -p build && touch $@

test: lint kernels
	$(BIN)/pytest -n $(JOBS)
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pytest -m cuda; fi

lint: .venv/.installed-dev lint-c
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-c: .venv/.installed-dev
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	mkdir -p build
	$(CC) $(C_OPTIONS) $(WARNINGS) $(PYTHON_HEADERS) -O3 -fPIC -shared csrc/*.c fuzz/*.c -o build/strict.so
	$(BIN)/clang-tidy --quiet csrc/*.c -- $(C_OPTIONS) $(PYTHON_HEADERS)

# The C extension under sanitizers, on damaged files and on another CPU, and the package without it.
test-c: test-sanitized test-damaged test-arm test-no-compiler test-installs

test-sanitized: .venv/.installed-dev
	rm -rf build/sanitized
	CFLAGS="$(SANITIZERS)" $(BIN)/python setup.py --quiet build --build-base build/sanitized --build-lib build/sanitized
	grep -q __asan_init build/sanitized/onecopy/transforms/imaging/_kernels.*.so
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONMALLOC=malloc PYTHONPATH=build/sanitized $(BIN)/pytest -q --capture=sys tests/transforms/imaging

build/seeds: fuzz/seeds.py .venv/.installed-dev $(KERNELS)
	rm -rf $@
	$(BIN)/python fuzz/seeds.py $@

build/mutate: $(C_FILES)
	mkdir -p build
	$(CC) $(C_OPTIONS) $(SANITIZERS) $(FUZZED) fuzz/mutate.c -lm -o $@

build/mutate-arm: $(C_FILES) | .venv/.installed-dev
	mkdir -p build
	$(BIN)/python -m ziglang cc -target aarch64-linux-musl $(C_OPTIONS) -O3 $(FUZZED) fuzz/mutate.c -o $@

build/qemu-aarch64:
	.ci/fetch-qemu build

test-damaged: build/mutate build/seeds
	build/mutate 1000 build/seeds/*

test-arm: build/mutate build/mutate-arm build/qemu-aarch64 build/seeds
	build/mutate 100 build/seeds/* > build/digest
	build/qemu-aarch64 build/mutate-arm 100 build/seeds/* | diff build/digest -

# Guided by coverage. It needs clang and its libFuzzer (Debian's clang and libclang-rt-dev).
fuzz: build/seeds
	clang $(C_OPTIONS) $(SANITIZERS) -fsanitize=fuzzer $(FUZZED) -lm -o build/fuzzer
	mkdir -p build/corpus
	build/fuzzer -max_total_time=$(or $(DURATION),600) -artifact_prefix=build/ build/corpus build/seeds

INSTALL = rm -rf build/$@ && $(BIN)/pip install --quiet --no-deps --no-cache-dir --target build/$@
INSTALLED = PYTHONPATH=$(CURDIR)/build/$@ $(BIN)/python
DESCRIBE = $(INSTALLED) -c "from onecopy.transforms.imaging import extension as e; print(e.describe(), e.__file__)"

# The wheel is built from the source archive, so a file that is missing there shows.
build/dist: .venv/.installed-dev pyproject.toml setup.py $(C_FILES) $(shell find src -name '*.py')
	rm -rf $@
	$(BIN)/python -m build --quiet --outdir $@

test-no-compiler: build/dist
	export CC=false; $(INSTALL) build/dist/*.tar.gz
	$(DESCRIBE) | grep "was not built.*build/$@"
	$(INSTALLED) -m pytest -q -n $(JOBS) $(PIXEL_TESTS)

test-installs: build/dist
	set -e; for package in build/dist/*.whl "git+file://$(CURDIR)@$$(git rev-parse HEAD)"; do \
		$(INSTALL) "$$package"; $(DESCRIBE) | grep "compiled kernels.*build/$@"; $(INSTALLED) -m onecopy compare; \
	done

stress: .venv/.installed-dev
	ONECOPY_STRESS=1 $(BIN)/pytest tests/faults --timeout 0

# Every figure of docs/benchmarks.md. A missed target is reported, and does not stop the rest.
bench: .venv/.installed-dev
	@test -d "$(DATA)" || { echo "Name a folder of photos: make bench DATA=FOLDER"; exit 2; }
	-$(BIN)/onecopy compare "$(DATA)"
	-$(BIN)/python benchmarks/unchanged.py "$(DATA)"
	-$(BIN)/python benchmarks/store.py
	-$(BIN)/python benchmarks/shrinking.py
	-$(BIN)/python benchmarks/checked.py "$(DATA)"
	-$(BIN)/python benchmarks/launchers.py
	-$(if $(wildcard .venv-peers/.installed),$(PEERS),$(BIN))/python benchmarks/loader.py "$(DATA)" --plot docs/loader.png
	-$(if $(wildcard .venv-peers/.installed),$(PEERS),$(BIN))/python benchmarks/kernels.py "$(DATA)"
	-$(BIN)/python benchmarks/recipes.py "$(DATA)"
	-$(if $(wildcard .venv-peers/.installed),$(PEERS)/python benchmarks/recipes.py "$(DATA)" jitter)
	-$(BIN)/python benchmarks/fidelity.py "$(DATA)"
	-$(BIN)/python benchmarks/accuracy.py "$(DATA)"
	-$(BIN)/python benchmarks/fill.py "$(DATA)" --disk "$(DISK)" --network "$(NETWORK)"
	-$(BIN)/python benchmarks/storage.py "$(DATA)" --disk "$(DISK)" --network "$(NETWORK)"
	-$(BIN)/python benchmarks/shards.py "$(DATA)" --disk "$(DISK)" --network "$(NETWORK)"
	-$(BIN)/python benchmarks/files.py
	-$(BIN)/python benchmarks/patches.py
	-$(BIN)/python benchmarks/tables.py
	-$(BIN)/python benchmarks/many_files.py
	-$(BIN)/python benchmarks/memoize.py
	-$(BIN)/python benchmarks/memoize.py warm --photos "$(DATA)" --disk "$(DISK)" --network "$(NETWORK)"
	-$(BIN)/python benchmarks/epochs.py
	-$(BIN)/python benchmarks/rows.py
	-$(BIN)/python benchmarks/metadata.py
	-$(BIN)/python benchmarks/huge_list.py
	-$(BIN)/python benchmarks/cluster.py
	-$(BIN)/python benchmarks/diagnostics.py
	-$(BIN)/python benchmarks/memory_chart.py
	-if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/python benchmarks/gpu.py "$(DATA)"; fi

# FFCV compiles against libopencv-dev and libturbojpeg0-dev, and brings a second OpenCV wheel. SPDL needs ffmpeg.
peers:
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --editable ".[plot]" numba ffcv turboloader nvidia-dali-cuda130 spdl kornia-rs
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
	$(BIN)/pip install --quiet --no-deps $(ULTRALYTICS)
	touch $@ .venv/.installed
