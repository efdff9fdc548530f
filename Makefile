# The folder with etcd, kube-apiserver, kube-controller-manager and kubectl. The tests also need there
# what tests/fetch-programs names.
# Set it to use your own; otherwise they are fetched into .lab/.
KUBERNETES_BIN ?= $(CURDIR)/.lab/kubernetes/bin
override KUBERNETES_BIN := $(if $(filter /%,$(firstword $(KUBERNETES_BIN))),,$(CURDIR)/)$(KUBERNETES_BIN)
export KUBERNETES_BIN

.PHONY: demo screenshot test node-test dist bench chaos simulate lint generated golden programs test-programs

# SIMULATED adds that many simulated clusters, to see the console with a fleet.
demo: programs
	cargo run --locked --bin demo -- $(if $(SIMULATED),--simulated $(SIMULATED))

# Rewrites the README's picture of the console.
screenshot: test-programs
	cargo run --locked --bin demo -- --simulated 600 --screenshot docs/console.png

test: test-programs
	cargo test --locked --workspace

# Real pods from the real images, on a node in a QEMU guest. It needs root, and says which packages it lacks.
node-test: test-programs
	tests/node/build
	deploy/package
	tests/node/run

# Writes the archive of the programs, the charts and their checksums into dist/.
dist:
	deploy/package

# See docs/promises/performance.md. PARTS names some of the parts that `cargo run --bin bench -- --help` lists. JSON and SVG name files.
ROUNDS ?= 5
bench: test-programs
	cargo run --locked --release --bin bench -- --rounds $(ROUNDS) $(if $(JSON),--json "$(JSON)") $(if $(SVG),--svg "$(SVG)") $(PARTS)

# Real processes under random faults, judged by the API servers' audit logs.
DURATION ?= 20m
SEED ?= 1
chaos: programs
	cargo run --locked --bin chaos -- $(DURATION) $(SEED)

# The real cores in a simulated world. SEEDS is a count, or a range such as 41..42.
SEEDS ?= 10000
simulate: test-programs
	SEEDS=$(SEEDS) cargo test --locked --profile simulation --workspace --test e2e simulation_of -- --nocapture

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	tests/fetch-programs linters
	.lab/linters/bin/shellcheck .ci/run deploy/build-programs deploy/package tests/fetch-programs tests/node/*
	.lab/linters/bin/actionlint -shellcheck .lab/linters/bin/shellcheck .github/workflows/*
	.lab/web/node_modules/.bin/tsc --noEmit --allowJs --checkJs --strict --target es2022 hub/src/console/web/console.js
	.lab/web/node_modules/.bin/biome lint --error-on-warnings hub/src/console/web/console.js hub/src/console/web/console.css

# Rewrites deploy/crds/ and the generated pages of docs/reference/ from the code.
generated:
	WRITE_GENERATED=1 cargo test --locked --workspace --test e2e generated_files

# Rewrites tests/golden/ from what the commands print.
golden: test-programs
	WRITE_GOLDEN=1 cargo test --locked --workspace --test e2e -- commands rollouts bootstrap

programs test-programs:
ifeq ($(KUBERNETES_BIN),$(CURDIR)/.lab/kubernetes/bin)
	@tests/fetch-programs $(if $(filter test-programs,$@),all)
endif
