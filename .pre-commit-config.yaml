# The tools of `make lint`, from the environment that it builds. Set up with `make hooks`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^keras_janus/
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^keras_janus/
        pass_filenames: false
