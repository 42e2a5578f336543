# This workflow has not yet been run on GitHub. `.ci/run` itself has been run on Debian.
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
    # `.ci/run` installs Debian's packages as root. Ubuntu has Chromium only as a snap.
    container:
      image: python:3.11-bookworm
      # The tests kill processes, and something must reap their orphans.
      options: --init
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
