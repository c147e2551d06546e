name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: "tests, lint, docs and serving", python: "3.11", run: bash .ci/run }
          - { name: oldest dependencies, python: "3.11", run: make floors }
          - { name: newest Python, python: "3.14", run: make test test-slow }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.run }}
