name: Release

on:
  push:
    # Such as oprack-v0.3.0 for everything, or oprack-moe-gather-v0.3.0 for one wheel.
    tags: ["oprack-v*", "oprack-*-v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for torch and the CUDA toolkit
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: --override-channels --channel conda-forge python=3.11
      - run: ci/nox -s release -- "$GITHUB_REF_NAME"
      - name: Attach the files and the index to a draft release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tar -cf index.tar -C dist release
          find dist/release -type f ! -name index.html -print0 |
            xargs -0 gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes index.tar
