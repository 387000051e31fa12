PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# Kafka's jars, and the programs that had to be installed from conda-forge.
TOOLS := .tools
export PATH := $(CURDIR)/$(TOOLS)/java/bin:$(PATH):$(CURDIR)/$(TOOLS)/redis/bin:$(CURDIR)/$(TOOLS)/mosquitto/bin:$(CURDIR)/$(TOOLS)/mosquitto/sbin:/usr/sbin

.PHONY: demo test lint bench redis java kafka mosquitto chromium

demo: .venv/.base
	$(BIN)/roamcast demo

test: .venv/.dev redis kafka mosquitto chromium
	@# Compile once here, and not in each of the hundreds of processes that the tests start.
	@$(BIN)/python -m compileall -q models state stream roamcast
	@$(BIN)/roamcast demo --users 3 --days 3 >/dev/null 2>&1
	@$(BIN)/python -c 'from roamcast.stream.engine import warmup as w; w.warm_up(w.Settings())' 2>/dev/null
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist worksteal $(PYTEST_ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy roamcast

bench: .venv/.dev .venv/.bench redis kafka mosquitto chromium
	$(BIN)/python -m benchmarks.doors
	$(BIN)/python -m benchmarks.stays $(wildcard $(ROAMCAST_DATA)/cabspotting.parquet)
	$(BIN)/python -m benchmarks.devices $(addprefix --geolife ,$(ROAMCAST_GEOLIFE)) \
		$(addprefix --studentlife ,$(wildcard $(ROAMCAST_DATA)/studentlife.parquet))
	$(BIN)/python -m benchmarks.trips $(wildcard $(ROAMCAST_DATA)/cabspotting.parquet)
	$(BIN)/python -m benchmarks.labels
	$(BIN)/python -m benchmarks.replay $(wildcard $(ROAMCAST_DATA)/*.parquet)
	$(BIN)/python -m benchmarks.files $(ROAMCAST_GEOLIFE)
	$(BIN)/python -m benchmarks.worker
	$(BIN)/python -m benchmarks.web
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.relay
	$(BIN)/python -m benchmarks.map
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.hgarn
	$(BIN)/python -m benchmarks.hgarn_worker

# Installs Debian's packages $(1), or else conda-forge's $(2), or else says that $(3) is needed.
define install
if command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
	apt-get update -qq && apt-get install -y -qq --no-install-recommends $(1); \
elif conda=$$(command -v micromamba || command -v mamba || command -v conda); then \
	"$$conda" create -y -q -p "$(CURDIR)/$(TOOLS)/$@" --override-channels -c conda-forge $(2); \
elif command -v apt-get >/dev/null; then \
	sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends $(1); \
else \
	echo "The tests need $(3) on PATH." >&2; exit 1; \
fi
endef

redis:
	@command -v redis-server >/dev/null && exit 0; \
	$(call install,redis-server,redis-server,redis-server 6.2 or newer)

mosquitto:
	@command -v mosquitto >/dev/null && exit 0; \
	$(call install,mosquitto,mosquitto,Mosquitto 2 or newer)

java:
	@has_jdk() { java --list-modules 2>/dev/null | grep -Eq '^jdk.compiler@(2[5-9]|[3-9][0-9])'; }; \
	has_jdk && command -v mvn >/dev/null && exit 0; \
	$(call install,openjdk-25-jdk-headless maven,'openjdk>=25' maven,Maven and a JDK 25 or newer) && \
	{ has_jdk || { echo "The tests need a JDK 25 or newer, first on PATH." >&2; exit 1; }; }

kafka: $(TOOLS)/kafka/.fetched

$(TOOLS)/kafka/.fetched: tests/support/kafka/pom.xml | java
	rm -rf $(@D)
	mvn -B -q -f $< dependency:copy-dependencies -DoutputDirectory="$(CURDIR)/$(@D)"
	@touch $@

chromium:
	@for name in chromium chromium-browser google-chrome; do command -v $$name >/dev/null && exit 0; done; \
	if command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium; \
	else \
		$(BIN)/playwright install chromium; \
	fi

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
