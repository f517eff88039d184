PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin
PACKAGES := $(shell sed -n 's/^"lunar_pilot\.[a-z_]*" = "\(.*\)"/\1/p' pyproject.toml)
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
INSTALL_EDITABLE := $(UV) pip install --quiet --python .venv --config-settings-package lunar-pilot:editable_mode=strict

.PHONY: demo test check docs install constraints

demo: install
	$(BIN)/lunar-pilot demo --out $(OUT)

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p lunar_pilot.,$(PACKAGES))
	$(BIN)/mypy benchmarks docs

docs: install
	$(BIN)/python docs/build_reference.py

# A strict editable install links each file into build/, which lets mypy follow lunar_pilot.*. A new file needs a new link.
install: .venv/.dependencies
	@find $(PACKAGES) -type f -not -path '*/__pycache__/*' | sort > .venv/.sources.new
	@cmp -s .venv/.sources.new .venv/.sources && test -d build || \
		$(INSTALL_EDITABLE) --no-deps --no-build-isolation --reinstall-package lunar-pilot --editable .
	@$(BIN)/python -m compileall -qq build
	@mv .venv/.sources.new .venv/.sources

constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --universal --python-version $$(cat .python-version) \
		--upgrade --no-annotate --custom-compile-command "make constraints" --output-file constraints.txt

# uv reads .python-version, and finds or downloads that interpreter. Where Python may not cache bytecode, as in many
# containers, each process would compile its libraries again, so uv compiles them once.
.venv/.dependencies: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --constraints constraints.txt --requirements pyproject.toml --extra dev \
		$(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet --disable-pip-version-check uv
