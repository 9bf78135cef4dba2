# make run       builds ortet, starts a node in the background and shows a fork
#                RUNTIME=process runs its sandboxes on the host's kernel, in place of VMs
#                FEATURES=peers adds the exchange of layers between a cluster's nodes
# make stop      pauses that node's sandboxes and stops it
# make test      runs the tests in containers, and in VMs those that concern a VM
# make test-all  runs every test on both runtimes, and the slow suites too
# make lint      checks formatting, lints and types
# make console   builds console/src into console/dist, which the binary embeds
# make bench     builds ortet and ortet-bench, for `sudo target/release/ortet bench`
# make bench-repository  measures the repository; PARTS="restore cache" chooses some parts
# make bench-clients     measures a kill() while one client holds 1,000 commands open
# make bench-egress      measures the time and memory that the egress proxy takes
# make dist      builds a .deb, a tarball and the Python wheel, in target/dist
#
# Each installs what it needs, and uses sudo where that takes root.

DATA_DIR ?= /var/lib/ortet
LISTEN ?= 127.0.0.1:8000
PROFILE ?= release
# Only from the command line: a stray variable must not change what contains a sandbox.
RUNTIME :=
# `make run` leaves out the optional features, which a single node cannot use.
FEATURES :=

NODE_PACKAGES := ca-certificates e2fsprogs kmod mmdebstrap
VM_PACKAGES := qemu-system-x86
HOST_PACKAGES := $(NODE_PACKAGES) $(if $(filter process,$(RUNTIME)),,$(VM_PACKAGES)) gcc libc6-dev
TEST_PACKAGES := busybox-static git iproute2 microsocks musl nftables openssl python3-venv qemu-utils runc skopeo umoci
CONDA_PACKAGES := actionlint etcd kubernetes-helm kubernetes-server seaweedfs
CONDA_PROGRAMS := actionlint etcd helm kube-apiserver weed

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
ORTET := $(TARGET)/$(PROFILE:dev=debug)/ortet
# What the packages carry beside ortet. It is made from Debian's archive.
override BUNDLE := $(if $(shell grep -x ID=debian /etc/os-release),$(TARGET)/bundle)
TOOLS := $(TARGET)/tools
VENV := $(TOOLS)/venv
RUNTIME_FLAG := $(RUNTIME:%=--runtime=%)
BUILD_PROGRAMS := cargo build --locked --profile $(PROFILE) --package ortet --package ortet-bench
AS_ROOT := $(CURDIR)/scripts/as-root
WITH_TOOLS := PATH="$(VENV)/bin:$(TOOLS)/usr/bin:$(TOOLS)/conda/bin:$(TOOLS)/node_modules/.bin:$(CURDIR)/scripts:$$PATH"
TYPED_PYTHON = $(shell find . -name '*.py' -not -path './tests/*' -not -path './target/*' -not -path '*/.*')

SLOW_RUST_TESTS := aside::a_sleep aside::every_kind aside::it_is_forked_and aside::more_sandboxes \
	family::deep_stacks builds::sixteen_clients clouds::a_lazily_read_image layers::random_stacks lifecycle::a_hundred \
	speed::the_quick_benchmark tests::stores:: repository_start::a_store_that_is_away whole::points files::a_slow_upload \
	reclaiming:: space::two_hundred_nodes datasets::elsewhere:: datasets::versions datasets::a_fresh_fork diffs::trees:: kernels::one_kernel
SLOW_SDK_TESTS := $(addprefix tests/sdk/,test_clients.py test_cluster.py test_datasets.py test_harbor.py test_hosts.py test_inspect.py test_kubernetes.py test_machines.py test_real_work.py \
	test_console.py test_diffs_cluster.py test_interpreter.py test_replay.py test_services_cluster.py test_trust.py test_volumes_in_use.py test_webhook_settings.py test_webhooks_cluster.py)
# Which end-to-end tests `make test` runs in VMs, and which of those it leaves out in containers.
VM_TESTS := $(shell sed -nE 's/^(vm|both) //p' tests/e2e/runtimes.txt)
VM_ONLY_TESTS := $(shell sed -n 's/^vm //p' tests/e2e/runtimes.txt)
PYTEST = $(WITH_TOOLS) ORTET_TEST_BINARY="$${ORTET_TEST_BINARY:-$(TARGET)/debug/ortet}" \
	as-root python -B -m pytest -p no:cacheprovider
# Cargo builds as the user, and only what it runs is root.
CARGO_AS_ROOT := $(WITH_TOOLS) CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=as-root cargo
CARGO_TEST := $(CARGO_AS_ROOT) test --locked --workspace --no-fail-fast
COMPARE := $(WITH_TOOLS) "$(TARGET)/debug/xtask" compare --binary "$${ORTET_TEST_BINARY:-$(TARGET)/debug/ortet}"
# Tells an inner make that these targets are done.
MADE := -o test-packages -o test-tools -o sdk-tools -o test-build
# The last release, whose pauses, snapshots and running sandboxes this tree must take over.
RELEASE := e3b0ada
RELEASED := $(TARGET)/released-$(RELEASE)

.PHONY: run stop bench bench-clients bench-egress bench-repository dist test test-all test-build test-rust test-sdk test-compare lint
.PHONY: test-rust-slow test-sdk-slow test-compare-all test-nested test-upgrade
.PHONY: test-process test-process-all quick-rust-process quick-rust-vm quick-others
.PHONY: quick-sdk-process quick-sdk-vm quick-compare-process quick-compare-vm
.PHONY: host-packages test-packages test-tools sdk-tools
.PHONY: console test-console browser-tools
.NOTPARALLEL:

ifneq ($(filter-out vm process,$(RUNTIME)),)
$(error RUNTIME is "$(RUNTIME)"; use vm or process)
endif

run: host-packages
	cargo build --locked --profile $(PROFILE) --no-default-features $(FEATURES:%=--features=%)
	-@"$(AS_ROOT)" "$(ORTET)" setup --data-dir "$(DATA_DIR)" $(RUNTIME_FLAG)
	@"$(AS_ROOT)" "$(ORTET)" doctor --no-trial --data-dir "$(DATA_DIR)" $(RUNTIME_FLAG)
	@set -e; \
	ORTET_URL=$$("$(AS_ROOT)" scripts/background-node start "$(ORTET)" "$(DATA_DIR)" $(LISTEN) $(RUNTIME_FLAG)); \
	ORTET_API_KEY=$${ORTET_API_KEY:-$$("$(AS_ROOT)" cat "$(DATA_DIR)/api-key")}; \
	export ORTET_URL ORTET_API_KEY; \
	echo; ORTET="$(ORTET)" examples/live-fork.sh; echo; \
	echo "The node runs on until 'make stop', and logs to $(DATA_DIR)/serve.log."; \
	echo "For E2B's SDKs and the ortet command:"; echo; \
	"$(ORTET)" env | sed 's/^/  /'; \
	echo "  export PATH=\"$(dir $(ORTET)):\$$PATH\""

stop:
	@"$(AS_ROOT)" scripts/background-node stop "$(DATA_DIR)"

bench: host-packages
	$(BUILD_PROGRAMS)

# It measures the release build. What drives it is built with the tests, whose harness it shares.
bench-repository: bench test-tools
	ORTET_TEST_BINARY="$(ORTET)" $(CARGO_AS_ROOT) bench --locked --workspace --profile dev \
		--bench repository -- $(PARTS)

bench-clients: bench test-tools
	$(WITH_TOOLS) ORTET_TEST_BINARY="$(ORTET)" as-root python -B tests/sdk/bench_clients.py

bench-egress: bench test-tools
	$(WITH_TOOLS) ORTET_TEST_BINARY="$(ORTET)" as-root python -B tests/sdk/bench_egress.py

dist:
	@scripts/install-packages binutils gcc libc6-dev python3-venv
	$(BUILD_PROGRAMS)
ifneq ($(BUNDLE),)
	@scripts/install-packages $(NODE_PACKAGES)
	"$(AS_ROOT)" rm -rf "$(BUNDLE)"
	"$(AS_ROOT)" "$(ORTET)" bundle "$(BUNDLE)"
	"$(AS_ROOT)" chown -R "$$(id -u)" "$(BUNDLE)"
else
	@echo "This host is not Debian, so the packages get no bundle, and their nodes need apt."
endif
	scripts/package $(if $(BUNDLE),--bundle "$(BUNDLE)") "$(ORTET)" "$(TARGET)/dist" $(NODE_PACKAGES)
	@test -x "$(VENV)/bin/pip" || python3 -m venv "$(VENV)"
	"$(VENV)/bin/pip" wheel --quiet --no-deps --wheel-dir "$(TARGET)/dist" ./python

# It goes on after a failure, so that one run shows them all.
test: test-build sdk-tools
	$(MAKE) --keep-going $(MADE) quick-rust-process quick-rust-vm quick-others

test-all: test-rust test-rust-slow test-sdk test-sdk-slow test-upgrade test-nested \
	test-compare-all test-process-all

# The parts of `make test`.
quick-%-process: export ORTET_TEST_RUNTIME := process
quick-%-vm: export ORTET_TEST_RUNTIME := vm

quick-rust-process: test-build test-tools
	$(CARGO_TEST) -- $(SLOW_RUST_TESTS:%=--skip=%) $(VM_ONLY_TESTS:%=--skip=%)

quick-rust-vm: test-build test-tools
	$(CARGO_TEST) --test e2e -- $(SLOW_RUST_TESTS:%=--skip=%) $(VM_TESTS)

# These leave a core idle, which CI fills with the target MEANWHILE.
quick-others:
	scripts/side-by-side "$(MADE) quick-sdk-process quick-sdk-vm quick-compare-process quick-compare-vm" \
		"$(MADE) $(or $(MEANWHILE),test-build)"

quick-sdk-process: test-build sdk-tools
	$(PYTEST) $(SLOW_SDK_TESTS:%=--ignore=%) -m 'not vm'

quick-sdk-vm: test-build sdk-tools
	$(PYTEST) $(SLOW_SDK_TESTS:%=--ignore=%) -m vm

quick-compare-process quick-compare-vm: test-build test-tools
	$(COMPARE) --short

# With xtask, since `cargo xtask` would give its dependencies other features and compile them again.
test-build: test-packages
	cargo build --locked --workspace --tests --bin xtask --bin ortet-bench

# These use the one runtime that ORTET_TEST_RUNTIME names, by default `vm`.
test-rust: test-build test-tools
	$(CARGO_TEST) -- $(SLOW_RUST_TESTS:%=--skip=%)

test-rust-slow: test-build test-tools
	@# Without Microsoft's emulator, the Azure test says that it was skipped.
	@! command -v npm >/dev/null || test -x "$(TOOLS)/node_modules/.bin/azurite-blob" || \
		npm install --prefix "$(TOOLS)" --ignore-scripts --no-audit --no-fund azurite
	$(CARGO_TEST) -- $(SLOW_RUST_TESTS)

test-sdk: test-build sdk-tools
	$(PYTEST) $(SLOW_SDK_TESTS:%=--ignore=%)

test-console: test-build browser-tools
	$(PYTEST) tests/sdk/test_console.py

test-sdk-slow: test-build browser-tools
	scripts/install-harbor "$(TOOLS)"
	$(PYTEST) $(SLOW_SDK_TESTS)

test-compare: test-build test-tools
	$(COMPARE) --short

test-compare-all: test-build test-tools
	$(COMPARE)

test-process test-process-all: export ORTET_TEST_RUNTIME := process

test-process: test-build test-tools
	$(CARGO_TEST) --test e2e -- $(SLOW_RUST_TESTS:%=--skip=%)
	$(COMPARE) --short

test-process-all: test-build sdk-tools browser-tools
	scripts/install-harbor "$(TOOLS)"
	$(CARGO_TEST) --test e2e
	$(PYTEST) --ignore=tests/sdk/test_kubernetes.py
	$(COMPARE)

test-upgrade: test-tools $(RELEASED)/target/debug/ortet
	ORTET_TEST_RELEASED_BINARY="$(RELEASED)/target/debug/ortet" $(CARGO_TEST) --test e2e -- upgrade::

$(RELEASED)/target/debug/ortet:
	mkdir -p "$(RELEASED)" && git archive $(RELEASE) | tar -x -C "$(RELEASED)"
	cd "$(RELEASED)" && cargo build --locked --target-dir target

test-nested: test-build
	"$(TARGET)/debug/xtask" nested $(NESTED)

console: console/node_modules/.package-lock.json
	cd console && $(WITH_TOOLS) npm run --silent build

console/node_modules/.package-lock.json: console/package-lock.json | test-tools
	cd console && $(WITH_TOOLS) npm ci

lint: test-tools console/node_modules/.package-lock.json
	cargo fmt --all --check
	cd console && $(WITH_TOOLS) npm run --silent lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(if $(TYPED_PYTHON),$(VENV)/bin/mypy $(TYPED_PYTHON))
	@$(WITH_TOOLS); if command -v actionlint >/dev/null; then actionlint .github/workflows/*.yml; \
		else echo "SKIPPED: the workflows' check, which needs actionlint or micromamba"; fi
	@# Clippy links nothing, so any path spares it from compiling libFuzzer's C++.
	CUSTOM_LIBFUZZER_PATH=/dev/null nice cargo clippy --locked --workspace --all-targets --all-features -- -D warnings

host-packages:
	@scripts/install-packages $(HOST_PACKAGES)

test-packages:
	@scripts/install-packages $(HOST_PACKAGES) $(TEST_PACKAGES)

test-tools: test-packages
	@test -x "$(VENV)/bin/pip" || python3 -m venv "$(VENV)"
	@"$(VENV)/bin/pip" install --quiet --disable-pip-version-check --upgrade -r tests/sdk/requirements.txt
	@# Unpacked, because installing it would start a registry that listens on every address.
	@$(WITH_TOOLS); command -v docker-registry >/dev/null || { cd "$(TOOLS)" && \
		apt-get download -q docker-registry && dpkg-deb -x docker-registry_*.deb .; }
	@# Likewise. From Debian 13 on, promtool is a package of its own.
	@$(WITH_TOOLS); for tool in prometheus promtool; do command -v $$tool >/dev/null || { cd "$(TOOLS)" && \
		apt-get download -q $$tool && dpkg-deb -x $${tool}_*.deb . && rm $${tool}_*.deb; } || exit; done
	@# Without these, the checks that need them say that they were skipped.
	@$(WITH_TOOLS); ! command -v micromamba >/dev/null || which $(CONDA_PROGRAMS) >/dev/null || { \
		rm -rf "$(TOOLS)/conda" && micromamba create -q -y -p "$(TOOLS)/conda" -c conda-forge $(CONDA_PACKAGES); }

browser-tools: test-tools
	@scripts/install-packages chromium fonts-dejavu-core fonts-inter
	@"$(VENV)/bin/pip" install --quiet --disable-pip-version-check playwright

sdk-tools: test-tools
	cd tests/sdk/js && $(WITH_TOOLS) npm update
