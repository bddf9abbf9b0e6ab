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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: |  # the last is python3
            3.13
            3.11
      - name: Make room for the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Allow the user namespaces that bubblewrap and Chromium need
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # Both environments hard-link the wheels from uv's cache. A second copy would not fit.
      - run: .ci/run
