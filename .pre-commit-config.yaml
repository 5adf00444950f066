# The hook is CI's own lint step, so the two cannot disagree.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import rules
        entry: make lint
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
