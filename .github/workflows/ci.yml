name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      # With micromamba the tests run on MySQL 8, and without it on MariaDB.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
