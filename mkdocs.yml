site_name: keras_janus
strict: true
use_directory_urls: false  # So that site/index.html opens without a server.
exclude_docs: "*.py*"
hooks: [docs/reference.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            filters: ["!^_"]
            heading_level: 2
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Get a classifier: [teaching.md, training.md, models.md, data.md]
  - Speed it up: [faster.md, benchmarks.md]
  - Run it: [device.md, operations.md, server.md, phones.md]
  - The papers' parts: [janus.md, accumulation-and-mec.md]
  - Reference: [python.md, commands.md, formats.md]
