repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and clang-format
        entry: ci/nox -s lint -- --fix
        language: system
        pass_filenames: false
