PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
OLDEST_PYTHON ?= python3.11
VENV ?= .venv
BIN = $(VENV)/bin
# The contract, every command and a model in every placement: what each kind of Spark must pass.
PORTABLE = tests/test_contract.py tests/test_commands.py tests/test_shop_commands.py \
	tests/test_placements.py -k "eifcf-auto or commands or (every_placement and gals)"

.PHONY: demo test test-all test-slow test-connect test-oldest test-benchmarks lint archive java

demo: java $(VENV)/.installed
	$(BIN)/spark-cf demo

test: java $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

# The last three each keep about one core busy, so two run at a time.
test-all: test test-slow
	$(MAKE) --jobs 2 --output-sync test-benchmarks test-oldest test-connect

test-slow: java $(VENV)/.installed-platforms
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-connect: java $(VENV)/.installed-platforms
	$(BIN)/pytest -q $(PORTABLE) --connect

# Spark 3.5, with the lowest declared version of Python and of every library.
test-oldest: java $(VENV)/oldest/.installed
	$(VENV)/oldest/bin/pytest -q $(PORTABLE)

test-benchmarks: java $(VENV)/.installed-platforms
	$(BIN)/python -m benchmarks.tiny

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# spark-cf and the libraries that executors import, for `spark-submit --archives`. WITH names more.
archive: $(BIN)/pip
	rm -rf build/archive
	mkdir -p build
	$(BIN)/python scripts/requirements.py archive > build/archive.txt
	$(BIN)/pip install --quiet --target build/archive -r build/archive.txt $(WITH)
	$(BIN)/pip install --quiet --target build/archive --no-deps --upgrade .
	rm -rf build/archive/bin build/archive/pyarrow/tests build/archive/pyarrow/include
	rm -rf build/archive/numba/tests build/archive/pandas/tests build/archive/s*/*/tests
	mkdir -p dist
	tar -C build/archive -cf - . | gzip -1 > dist/spark-cf.tar.gz

java:
	$(if $(shell command -v "$${JAVA_HOME:+$$JAVA_HOME/bin/}java"),@:,$(error Java was not found. Install Java 17 or newer, or set JAVA_HOME))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/oldest/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(PYTHON) scripts/requirements.py lowest > $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet --no-compile -r $(@D)/lowest.txt --editable . pytest chispa hypothesis psutil
	touch $@

# For the slow tests: an S3 server, MLflow, Hadoop's S3A jars, and Airflow with its own libraries.
$(VENV)/.installed-platforms: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-compile --editable '.[platforms]'
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/s3a sagemaker-pyspark==1.4.5
	$(PYTHON) -m venv $(VENV)/airflow
	$(VENV)/airflow/bin/pip install --quiet --no-compile 'apache-airflow-core>=3,<4'
	$(VENV)/airflow/bin/pip install --quiet --no-compile --no-deps apache-airflow-providers-apache-spark
	touch $@
