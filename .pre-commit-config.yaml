# pre-commit installs this ruff from PyPI. Keep its version equal to that in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        types: [python]
        additional_dependencies: &ruff [ruff==0.17.8]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        types: [python]
        additional_dependencies: *ruff
