name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  linux:
    name: Linux ${{ matrix.processor }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # Lint and the GPU compilers say the same on every host, so one job runs them.
          - { processor: x86-64, runner: ubuntu-24.04, command: .ci/run }
          - { processor: Arm, runner: ubuntu-24.04-arm, command: make test }
    runs-on: ${{ matrix.runner }}
    # GCC 12 and clang 14, whose warnings the sources are free of.
    container: python:3.11-bookworm
    timeout-minutes: 90
    env:
      # The default build of torch for Linux brings 5 GB of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the speech synthesiser
        run: apt-get update -qq && apt-get install -y -qq espeak-ng
      - name: Build and test
        run: ${{ matrix.command }}

  macos:
    name: macOS
    runs-on: macos-15
    timeout-minutes: 90
    env:
      MAX_JOBS: 3 # for the runner's memory
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the speech synthesiser
        run: brew install espeak-ng
      - name: Build and test on the CPU and in the emulator
        run: make test ARGS="-k 'not mps'"
      # The runner's GPU is virtual, so what it says is shown, and does not decide the job.
      - name: Check every op on MPS
        continue-on-error: true
        timeout-minutes: 20
        run: .venv/bin/python -m brotensor_torch check --device mps
