name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # This runner has KVM, so guests run on it, and on the makers' Firecracker.
  firecracker:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - name: Fetch Firecracker
        run: |
          make host-packages
          # With the features of `make run`, which nothing else here builds.
          cargo build --locked --no-default-features
          sudo target/debug/ortet setup --data-dir /opt/ortet
          sudo install /opt/ortet/bin/firecracker /usr/local/bin/
          sudo modprobe ublk_drv || echo "This kernel has no ublk, so FUSE serves the disks."
      - run: make lint test-rust test-rust-slow test-sdk test-sdk-slow
        env:
          ORTET_TEST_VMM: firecracker

  emulated:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: make test-rust test-compare test-nested
        env:
          ORTET_TEST_CONFIG: vmm.accelerator = "emulated"
