name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      gpu:
        description: Run on a self-hosted runner with the label "gpu", in place of the CPU checks
        type: boolean
        default: true

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    if: ${{ !inputs.gpu }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'schedule' && 180 || 60 }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is the default. The hosts need 3.12.
          python-version: |
            3.12
            3.11
      - name: Make room for the hosts' environments
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - run: .ci/run ${{ github.event_name == 'schedule' && '--all' || '' }}

  gpu:
    if: ${{ inputs.gpu }}
    runs-on: [self-hosted, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/setup test,bench
      - run: .venv/bin/python -m benchmarks.gpu --out build/gpu-results --all
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          path: build/gpu-results
