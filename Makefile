PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(shell find proxy -name '*.py' -o -name '*.[ch]') setup.py
TEST_GROUPS := $(addprefix tests/,unit simulation differential system compat)

.PHONY: demo test test-unit test-package test-sanitized test-deployment bench soak fuzz lint reference install clean

demo: install
	$(BIN)/pgweir demo

# The first command installs PostgreSQL if it is missing, once, before the tests start in parallel.
test: install .venv/clients
	$(BIN)/python -c 'from pgweir.demo.postgres import announce; announce()'
	$(BIN)/pytest -n 4 --dist loadfile $(ARGS)

test-unit: .venv/tools
	PGWEIR_TEST_SEEDS=4 PYTHONPATH=proxy $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal tests/unit tests/simulation $(ARGS)

test-package: .venv/tools
	$(BIN)/pytest -m package -o 'pythonpath=tests $(TEST_GROUPS) proxy' $(ARGS)

# The source, with the native transport built beside it. Python's own allocator would hide an overrun.
SANITIZED := $(CURDIR)/build/sanitized
test-sanitized: .venv/tools
	rm -rf $(SANITIZED) && mkdir -p build && cp -r proxy $(SANITIZED) && rm -f $(SANITIZED)/pgweir/net/*.so
	$(CC) -shared -fPIC -g -O1 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		proxy/pgweir/net/epoll_loop.c -o $(SANITIZED)/pgweir/net/epoll_loop.so
	PYTHONPATH=$(SANITIZED) PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)" \
		$(BIN)/pytest tests/unit/test_links.py tests/differential/test_protocol.py $(ARGS)

test-deployment: install
	$(BIN)/pytest -m deployment $(ARGS)

bench: install
	$(BIN)/python bench/run.py $(ARGS)

soak: install
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

# Uncompiled, since atheris follows Python's bytecode.
FUZZ := PYTHONPATH=proxy:tests $(BIN)/python -m fuzz
SECONDS_EACH ?= 300
fuzz: .venv/tools
	$(BIN)/pip install --quiet --disable-pip-version-check 'atheris>=3'
	for target in $(or $(TARGETS),$$($(FUZZ) 2>/dev/null)); do $(FUZZ) $$target -max_total_time=$(SECONDS_EACH) || exit; done

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=proxy $(BIN)/lint-imports --no-cache

reference: .venv/tools
	PYTHONPATH=proxy $(BIN)/python -m pgweir.config.reference config/pgweir.schema.json docs/configuration.md docs/pgbouncer.md

install: .venv/installed

clean:
	rm -rf .venv build dist proxy/*.egg-info

.venv/tools: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -c 'import tomllib; t = tomllib.load(open("pyproject.toml", "rb")); p = t["project"]; \
		print(*t["build-system"]["requires"], *p["dependencies"], *p["optional-dependencies"]["dev"], sep="\n")' > $@.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement $@.txt
	touch $@

# The exporter's own pins are stale. Where npm is missing, the tests of node-postgres and knex are skipped.
.venv/clients: .venv/tools
	mkdir -p $@
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $@/exporter \
		prometheus-pgbouncer-exporter==2.1.2 python-json-logger
	-npm install --silent --no-save --no-package-lock --prefix $@ pg@8 knex@3
	touch $@

# Not editable, so that what runs is what a wheel holds.
.venv/installed: .venv/tools $(SOURCES)
	@echo "Compiling pgweir, which takes about two minutes..."
	rm -rf build/lib* build/bdist*
	$(BIN)/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps --force-reinstall .
	touch $@
