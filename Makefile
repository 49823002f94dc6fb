# Needs only make and one of micromamba, mamba or conda. Everything is installed in .conda/.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
ENV := $(CURDIR)/.conda
PYTHON := "$(ENV)/bin/python"
# What lets conda's OpenCL loader see the system's own drivers. Windows needs nothing.
BRIDGE_Linux := ocl-icd-system
BRIDGE_Darwin := ocl_icd_wrapper_apple
BRIDGE := $(BRIDGE_$(shell uname -s))
INSTALL = "$(CONDA)" install --quiet --prefix "$(ENV)" --override-channels --channel conda-forge
export PATH := $(ENV)/bin:$(PATH)
export CONDA_ALWAYS_YES := true
export MAMBA_ALWAYS_YES := true

.PHONY: run lab test test-browser test-sycl lint bench clean

run: .conda/ready
	$(PYTHON) -m lab run vector_add --policy static --compare --check $(ARGS)

lab: .conda/ready
	$(PYTHON) -m lab open notebooks $(ARGS)

# The tests start hundreds of interpreters, which should not each compile the package.
test: .conda/ready-dev
	$(PYTHON) -m compileall -q lab
ifdef ARGS
	$(PYTHON) -m pytest $(ARGS)
else
	$(PYTHON) -m pytest -m "not alone and not browser and not sycl" --numprocesses 2 --dist worksteal
	$(PYTHON) -m pytest -m alone
endif

# It uses the system's Chromium, or else fetches Playwright's.
test-browser: .conda/ready-dev
	command -v chromium || command -v chromium-browser || $(PYTHON) -m playwright install chromium
	$(PYTHON) -m pytest -m browser $(ARGS)

# SYCLCXX names a compiler that takes -fsycl, in a shell that is set up for it.
test-sycl: .conda/ready-dev
	SYCLCXX="$(or $(SYCLCXX),icpx)" $(PYTHON) -m pytest -m sycl $(ARGS)

lint: .conda/ready-dev
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	"$(ENV)/bin/lint-imports"

bench: .conda/ready
	$(PYTHON) -m benchmarks $(ARGS)

clean:
	rm -rf .conda

.conda/created: environment.yml
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first."; exit 1; }
	rm -rf .conda
	"$(CONDA)" env create --quiet --prefix "$(ENV)" --file environment.yml
	$(if $(BRIDGE),$(INSTALL) $(BRIDGE))
	touch $@

.conda/ready: .conda/created pyproject.toml
	$(PYTHON) -m pip install --quiet --editable ".[notebooks,sanitize,tune]"
	touch $@

# Intel's CPU runtime gives the tests a second driver with a clock of its own.
.conda/ready-dev: .conda/ready
ifeq ($(shell uname -sm),Linux x86_64)
	$(INSTALL) intel-opencl-rt
endif
	$(PYTHON) -m pip install --quiet --editable ".[dev]"
	touch $@
