PYTHON ?= python3
# .venv has an editable install of the source. build/node has the compiled wheel that users install.
DEV := .venv/bin
NODE := build/node/bin
# arq and SAQ need an older redis-py, so their tests have an environment of their own.
OLD_REDIS := build/old-redis/bin
SOURCES := $(shell find client node -type f -not -name '*.pyc')
# The tests in a file share clusters, so each file runs in a single process. Many tests wait for
# timeouts, so five processes are needed to keep two cores busy.
PARALLEL ?= --numprocesses 5 --dist loadfile --no-loadscope-reorder
# Few modules of the tools are ever imported, so they are byte-compiled on demand.
INSTALL_TOOLS := install --quiet --disable-pip-version-check --no-compile
PROTOS := $(wildcard proto/tidelog/v1/*.proto)

.PHONY: build run test lint bench proto clean

run: $(NODE)/tidelog
	$(NODE)/tidelog up $(ARGS)

build: $(NODE)/tidelog

# In-process tests run the uncompiled source, and the nodes that tests start run the compiled build.
test: $(DEV)/pytest $(NODE)/tidelog $(OLD_REDIS)/arq
	TIDELOG_TEST_PYTHON=$(abspath $(NODE)/python) $(DEV)/pytest $(PARALLEL) $(ARGS)

lint: $(DEV)/pytest
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

bench: $(DEV)/pytest $(NODE)/tidelog
	TIDELOG_TEST_PYTHON=$(abspath $(NODE)/python) $(DEV)/python -m tests.bench $(ARGS)

proto: $(DEV)/pytest
	PATH="$(abspath $(DEV)):$$PATH" python -m grpc_tools.protoc -Iproto --python_out=client \
		--grpc_python_out=client --mypy_out=client --mypy_grpc_out=client $(PROTOS)

clean:
	rm -rf .venv build

$(DEV)/pytest: pyproject.toml
	$(PYTHON) -m venv .venv
	$(DEV)/pip $(INSTALL_TOOLS) --editable '.[dev]'
	touch $@

$(OLD_REDIS)/arq:
	$(PYTHON) -m venv build/old-redis
	$(OLD_REDIS)/pip $(INSTALL_TOOLS) arq 'saq[redis]'

$(NODE)/tidelog: pyproject.toml $(SOURCES)
	@echo "Building Tidelog. Compiling takes a few minutes."
	$(PYTHON) -m venv build/node
	$(NODE)/pip install --quiet --disable-pip-version-check .
	touch $@
