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
    timeout-minutes: ${{ matrix.script == 'run' && 30 || 120 }}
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
