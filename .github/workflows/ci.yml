name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for torch and the CUDA toolkit
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: >-
            --override-channels --channel conda-forge
            python=3.11 ccache cuda-version=13.0 cuda-nvcc-impl cuda-cudart-static cuda-cccl
      - run: .ci/run
