name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: python:3.14-trixie # Debian, for its Chromium, Prometheus and PostgreSQL
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
