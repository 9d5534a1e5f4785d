name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install clang, and what runs the portable kernels on aarch64
        run: |
          sudo apt-get update
          sudo apt-get install -y clang gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
      - run: make test
      - run: make test-long
      - run: make test-triton-3.6
