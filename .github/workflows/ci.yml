name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    # Every change gets .ci/run. The weekly run, or one started by hand, gets .ci/deep too.
    strategy:
      fail-fast: false
      matrix:
        script: ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request') && '["run"]' || '["run", "deep"]') }}
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.script == 'run' && 30 || 360 }}
    steps:
      - uses: actions/checkout@v4
        with:
          # The check of compatibility reads the released commit.
          fetch-depth: 0
      # A newer clippy has lints of its own, so the toolchain moves only with a commit.
      - run: |
          rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt,rust-src
          rustup default 1.95.0
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/${{ matrix.script }}

  miri:
    # Only Miri checks Rust's aliasing rules. It cannot map a file, so one test is left out.
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      MIRIFLAGS: -Zmiri-disable-isolation
    steps:
      - uses: actions/checkout@v4
      - run: |
          rustup toolchain install nightly --profile minimal --component miri,rust-src
          miri() { cargo +nightly miri test --locked --no-fail-fast --features ndarray,pool "$@"; }
          miri --test ownership --test dlpack --test storage -- --skip a_memory_map_comes_back_as_itself
          miri --doc -- memory:: tensor:: dlpack:: layout:: column:: table:: array:: env::

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
          rust-toolchain: 1.95.0
      - run: |
          python -m pip install dist/*.whl numpy pyarrow
          sed -n '/^```python/,/^```/p' README.md | grep -v '^```' | python -
          python tests/python/at_exit.py daemon
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
