# Every target installs what it needs. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/python
BIN := $(VENV)/bin
AIPERF := .venv-aiperf
PIP := $(BIN)/python -m pip install --quiet
JOBS := $(shell nproc)

export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
# So that the build folders share what they compile alike.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, which should not each compile the package.
unexport PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES := ca-certificates ccache cmake g++ libibverbs-dev libssl-dev liburing-dev ninja-build \
	python3-dev python3-venv $(if $(filter x86_64,$(shell uname -m)),libipsec-mb-dev)
RDMA_PACKAGES := cpio ibverbs-providers iproute2 kmod python3-pyverbs qemu-system-x86
ENGINE_TESTS := test-vllm test-sglang test-lmcache test-dynamo

RELEASE := c9fc04a
OLDEST_PYTHON := 3.10
NEWEST_PYTHON := 3.14
FUZZ_SECONDS ?= 600
# Tests wait a good deal, so one more than there are cores.
PARALLEL := -n $(shell echo $$(($(JOBS) < 7 ? $(JOBS) + 1 : 8)))
OWN_NETWORK := unshare --net $$([ $$(id -u) = 0 ] || echo --map-root-user)
OWN_LOOPBACK := $(OWN_NETWORK) sh -c 'ip link set lo up && exec "$$@"' -

SHELL_FILES := .ci/run deploy/install $(shell find scripts -type f -perm -u+x)
CXX_FILES := $(shell find native -name '*.h' -o -name '*.cc')
CORE_FILES := $(filter-out native/bench/% native/fuzz/% native/tests/%,$(CXX_FILES))
CMAKE_FILES := CMakeLists.txt $(shell find native -name CMakeLists.txt -o -name '*.cmake')
# Runs a GoogleTest program on all cores, and fails if any shard does.
in_shards = seq 0 $$(($(JOBS) - 1)) | \
	xargs -P $(JOBS) -I {} env GTEST_TOTAL_SHARDS=$(JOBS) GTEST_SHARD_INDEX={} $(1) --gtest_brief=1
python_abi = $$($(1) -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')

# The steps share apt, the venv and the cores; the compilers run in parallel by themselves.
.NOTPARALLEL:
.PHONY: help demo test test-native test-python test-hosts test-rdma rdma-guest test-install lint format \
	test-arm test-engines $(ENGINE_TESTS) proto bench bench-dram bench-codec bench-flash \
	bench-cluster bench-retention bench-vllm bench-metrics build packages test-deploy test-systemd \
	test-wheels test-chaos test-threads fuzz bench-load bench-record bench-gpu bench-scale \
	bench-planning bench-portable bench-directory bench-packed bench-agentx bench-simulator gpu-kit test-gpu-kit \
	test-devices test-fuzzers test-release test-all poc dist cluster cluster-stop cluster-tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

demo: build ## Prefill a real model in one process and answer from the cache in another
	$(BIN)/python examples/demo.py

poc: build $(VENV)/.bench ## Play TRACES=FOLDER through vLLM on the CPU: alone, with Mooncake and with ctxmem
	$(BIN)/python -m bench.poc $(TRACES) $(ARGS)

cluster: build cluster-tools ## Start etcd, S3, three nodes with TLS, Prometheus and traffic here
	@$(BIN)/python -m scripts.cluster start $(ARGS)

cluster-stop: ## Stop that cluster
	@$(BIN)/python -m scripts.cluster stop $(ARGS)

cluster-tools:
	@for tool in etcd prometheus seaweedfs; do scripts/conda-tool $$tool $$tool || exit; done

dist: packages ## Build wheels for x86-64 and aarch64 into dist/
	rm -rf dist
	@for arch in x86_64 aarch64; do for python in 3.10 3.11 3.12; do \
		scripts/build-wheel $$arch $$python || exit; done; done
	@ls dist

gpu-kit: packages ## Build dist/gpu-kit, whose script checks ctxmem on a GPU machine with no network
	scripts/gpu-kit 3.12

test-gpu-kit: $(VENV)/.requirements ## Build the GPU kit for this Python, and dry-run it with no network
	@scripts/apt-install iproute2
	scripts/gpu-kit $$($(BIN)/python -c 'import sys; print("%d.%d" % min(sys.version_info[:2], (3, 12)))')
	$(OWN_LOOPBACK) $(BIN)/python dist/gpu-kit/run --dry-run

test: test-native test-python ## Run the native tests, then the Python tests

# Most suites leave about a core idle, so two run at a time. test-arm runs alone, since it starts two
# emulators and one can take 5 GB.
test-all: test test-chaos test-arm ## Run every suite of tests, which takes about an hour
	$(MAKE) --keep-going test-engines test-rdma test-systemd >build/beside.log 2>&1 & \
	$(MAKE) --keep-going test-devices test-threads test-fuzzers test-release test-wheels \
		test-hosts test-deploy test-install test-gpu-kit; \
	status=$$?; wait $$! || status=$$?; cat build/beside.log; exit $$status

test-native: packages ## Run the C++ tests under ASan and UBSan
	@scripts/apt-install libgtest-dev
	cmake -S . -B build/asan -G Ninja --log-level=WARNING -DCTXMEM_TESTS=ON -DCTXMEM_STRICT=ON \
		-DCTXMEM_SANITIZE=address,undefined
	cmake --build build/asan -j $(JOBS)
	export UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1; $(call in_shards,build/asan/native_tests)

# Without address randomisation, since this ThreadSanitizer cannot cope with that of newer kernels.
test-threads: packages ## Run the C++ tests under ThreadSanitizer
	@scripts/apt-install libgtest-dev
	cmake -S . -B build/tsan -G Ninja --log-level=WARNING -DCTXMEM_TESTS=ON -DCTXMEM_SANITIZE=thread
	cmake --build build/tsan -j $(JOBS)
	export TSAN_OPTIONS=halt_on_error=1; $(call in_shards,setarch -R build/tsan/native_tests)

fuzz: build ## Fuzz each parser for FUZZ_SECONDS (600); ARGS names some of them
	@scripts/apt-install clang-19 libclang-rt-19-dev
	@$(PIP) atheris
	scripts/fuzz $(FUZZ_SECONDS) $(ARGS)

test-fuzzers: ## Check that each fuzzer builds and runs
	$(MAKE) --no-print-directory fuzz FUZZ_SECONDS=5

test-python: build ## Run pytest over shm and TCP; ARGS goes to pytest
	@scripts/apt-install openssl
	@scripts/conda-tool seaweedfs seaweedfs
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-devices: build ## Run the GPU and RDMA code on stand-ins for CUDA and the verbs library
	scripts/fake-verbs $(BIN)/pytest $(PARALLEL) tests/fabric tests/gpu \
		--transport shm --transport tcp --transport rdma $(ARGS)

test-hosts: build ## Run clusters with etcd across network namespaces, and partition them
	@scripts/apt-install iproute2 nftables
	@scripts/conda-tool etcd etcd
	@scripts/conda-tool seaweedfs seaweedfs
	@scripts/apt-unpack etcd-server forky
	$(OWN_NETWORK) $(BIN)/pytest tests/hosts $(ARGS)

test-release: build ## Prove compatibility with the released commit, built from git history
	@scripts/apt-install git iproute2 nftables openssl
	@scripts/conda-tool etcd etcd
	@scripts/conda-tool seaweedfs seaweedfs
	scripts/build-release $(RELEASE)
	$(OWN_LOOPBACK) $(BIN)/pytest tests/release $(ARGS)

test-chaos: build ## Check the promises on a cluster that is made to fail; ARGS=--help
	@scripts/apt-install git iproute2 nftables
	@scripts/conda-tool etcd etcd
	@scripts/conda-tool seaweedfs seaweedfs
	scripts/build-release $(RELEASE)
	$(OWN_NETWORK) --mount $(BIN)/python -m tests.chaos $(ARGS)

# The system's pyverbs loads only in the Python version that it was built for.
test-rdma: $(VENV)/.requirements ## Run the client and RDMA tests in a Soft-RoCE guest (Debian amd64)
	@scripts/apt-install $(RDMA_PACKAGES)
	@if [ "$(call python_abi,$(BIN)/python)" = "$(call python_abi,/usr/bin/python3)" ]; then \
		$(MAKE) --no-print-directory rdma-guest; \
	else \
		$(MAKE) --no-print-directory rdma-guest PYTHON=/usr/bin/python3 VENV=.venv-system \
			BUILD=build/python-system; \
	fi

rdma-guest: build
	scripts/link-pyverbs $(VENV)
	scripts/softroce-vm env TEST_WAIT_SECONDS=300 $(BIN)/pytest --timeout 900 --transport rdma -k rdma \
		tests/client tests/rdma tests/cluster/test_movers.py tests/security/test_isolation.py $(ARGS)

test-engines: ## Run the connectors in the real engines, or one: make test-vllm; LATEST=1 for the newest
	$(MAKE) --no-print-directory --keep-going $(ENGINE_TESTS)

test-vllm: build
	@scripts/apt-install iproute2
	@scripts/conda-tool etcd etcd
	$(BIN)/pytest tests/engines/vllm $(ARGS)

test-dynamo: build
	$(BIN)/pytest tests/engines/dynamo $(ARGS)

# These import the engine, so they run in its environment, where the checkout must not hide the wheel.
in_engine = PYTHONSAFEPATH=1 PYTHONDONTWRITEBYTECODE= $$env/bin/pytest --import-mode=append $(1) $(ARGS)

test-sglang: $(VENV)/.requirements | packages
	env=$$(scripts/engine-env sglang) && $(call in_engine,tests/engines/sglang)

test-lmcache: $(VENV)/.requirements | packages
	env=$$(scripts/engine-env lmcache) && $(call in_engine,tests/engines/lmcache) && \
		PYTHONPATH=$$env/previous $(call in_engine,tests/engines/lmcache -k 'not fresh_vllm')

test-arm: build ## Run the native tests on Arm under QEMU, and exchange blocks with x86
	@scripts/apt-install googletest libc6-arm64-cross qemu-user
	scripts/test-arm
	$(BIN)/pytest -n 2 tests/arm $(ARGS)

test-wheels: $(VENV)/.requirements ## Run the Python tests on the oldest and the newest Python
	@scripts/apt-install openssl
	@scripts/conda-tool seaweedfs seaweedfs
	scripts/test-wheel $(OLDEST_PYTHON) $(PARALLEL) --transport shm $(ARGS)
	scripts/test-wheel $(NEWEST_PYTHON) $(PARALLEL) --transport tcp $(ARGS)

test-deploy: build cluster-tools ## Check `make cluster`, the dashboard, the alerts, the manifests and the chart
	@scripts/apt-install iproute2 openssl systemd
	@scripts/apt-unpack prometheus
	@scripts/conda-tool compose docker-compose
	@scripts/conda-tool helm kubernetes-helm
	@scripts/conda-tool kubernetes kubernetes-server kubernetes-client
	$(OWN_LOOPBACK) $(BIN)/pytest tests/deploy $(ARGS)

test-systemd: build ## Install the unit, and run it under systemd in the Soft-RoCE guest (as root)
	@scripts/apt-install $(RDMA_PACKAGES) systemd
	scripts/test-systemd $(ARGS)

test-install: packages ## Check that a source, a wheel and a git install each work
	@scripts/apt-install git
	scripts/test-install $(PYTHON)

lint: build ## Run ruff, mypy, shellcheck, clang-format and clang-tidy
	@scripts/apt-install shellcheck
	@echo shellcheck; shellcheck --severity=warning $(SHELL_FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	@echo clang-tidy; ls -S $(BUILD)/CMakeFiles/*/Unity/*.cxx | xargs -n 1 -P $(JOBS) \
		$(BIN)/clang-tidy --quiet --config-file .clang-tidy -p $(BUILD) --extra-arg=-Wno-error \
		--extra-arg=-Wthread-safety \
		--extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-ignored-optimization-argument

format: $(VENV)/.requirements ## Format the Python and the C++
	$(BIN)/ruff check --quiet --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

# Newer compilers emit a runtime version check, which the protobuf that an engine pins may fail.
proto: ## Regenerate the gRPC messages
	@scripts/apt-install protobuf-compiler
	/usr/bin/protoc -Iproto --python_out=. --pyi_out=. proto/ctxmem/v1/control.proto

bench: bench-dram bench-codec bench-flash ## Run the next three benchmarks

bench-dram: build $(VENV)/.bench ## Measure DRAM beside Mooncake Store, LMCache and Valkey
	@scripts/conda-tool valkey valkey-server
	PATH="$(CURDIR)/.tools/valkey/bin:$$PATH" $(BIN)/python -m bench.dram $(ARGS)

bench-codec: build ## Measure compression on real KV
	$(BIN)/python -m bench.codec $(ARGS)

bench-flash: build $(VENV)/.bench ## Measure flash beside fio and Mooncake's SSD offload
	@scripts/apt-install fio
	$(BIN)/python -m bench.flash $(ARGS)

bench-cluster: build $(VENV)/.bench ## Measure lookups on 1 to 8 nodes, balance and outages
	@scripts/apt-install iproute2 nftables
	@scripts/conda-tool etcd etcd
	$(BIN)/python -m bench.cluster $(ARGS)

bench-directory: build ## Measure a turn on 3 to 32 nodes, and routers; TRACES=FOLDER simulates 256
	$(OWN_LOOPBACK) $(BIN)/python -m bench.directory $(if $(TRACES),--trace $(TRACES)/weka) $(ARGS)

bench-scale: build ## Measure locks, listings, clients, restarts and long conversations at scale
	cmake -S . -B build/bench -G Ninja --log-level=WARNING -DCTXMEM_BENCH=ON -DCTXMEM_STRICT=ON
	cmake --build build/bench -j $(JOBS)
	$(BIN)/python -m bench.scale $(ARGS)

bench-metrics: build ## Measure what scraping and an idle node cost
	$(BIN)/python -m bench.metrics $(ARGS)

bench-load: build ## Measure how time and memory grow with clients, conversations and tokens
	$(BIN)/python -m bench.load $(ARGS)

bench-record: build ## Measure what `ctxmem record` adds to a first token
	$(BIN)/python -m bench.record $(ARGS)

bench-planning: build ## Time `replay` and `plan`, and check their sampled curves; needs TRACES=FOLDER
	$(BIN)/python -m bench.planning $(TRACES)

bench-retention: build ## Compare hit rates with their targets and with LRU; needs TRACES=FOLDER
	$(BIN)/python -m bench.retention $(TRACES) $(ARGS)

bench-packed: build $(VENV)/.bench ## Measure packed blocks beside plain ones, a slow link and Mooncake
	@scripts/apt-install iproute2
	$(BIN)/python -m bench.packed $(ARGS)

bench-gpu: build ## On a GPU, measure copies beside pinned ones, and a reload beside a prefill
	$(BIN)/python -m bench.gpu
	$(BIN)/python -m bench.reload $(ARGS)

bench-portable: build ## Measure a portable load beside a native one
	$(BIN)/python -m bench.portable

bench-vllm: build $(VENV)/.bench ## Measure vLLM's time to first token beside its other connectors
	$(BIN)/python -m bench.vllm $(ARGS)

bench-agentx: build $(VENV)/.bench $(AIPERF)/.installed ## Drive vLLM with AIPerf on TRACES=FOLDER, beside Mooncake
	$(BIN)/python -m bench.agentx --aiperf $(AIPERF)/bin/aiperf $(TRACES) $(ARGS)

bench-simulator: build ## Check the simulator's LRU and optimum against kvcache-simulator on TRACES=FOLDER
	$(BIN)/python -m bench.simulator $(TRACES) $(ARGS)

build: $(BUILD)/.installed ## Build the package into the venv, editable

packages:
	@scripts/apt-install $(BUILD_PACKAGES)

$(BIN)/pip: | packages
	$(PYTHON) -m venv $(VENV)

# Ubuntu 22.04's pip lacks -C.
$(VENV)/.requirements: requirements-dev.txt | $(BIN)/pip
	$(PIP) 'pip>=23.1'
	$(PIP) -r $<
	@touch $@

$(VENV)/.bench: bench/requirements.txt $(VENV)/.requirements
	$(PIP) -r $<
	@touch $@

# AIPerf pins many packages, so it gets an environment of its own.
$(AIPERF)/.installed: bench/agentx/requirements.txt | $(VENV)/.requirements
	$(BIN)/python -m venv --clear $(AIPERF)
	$(BIN)/uv pip install --quiet --system-certs --python $(AIPERF) -r $<
	@touch $@

$(BUILD)/.installed: $(VENV)/.requirements pyproject.toml $(CMAKE_FILES) $(CORE_FILES) | packages
	$(PIP) --no-build-isolation -e . -Cbuild-dir=$(BUILD) -Ccmake.define.CTXMEM_STRICT=ON
	@touch $@
