site_name: tcri-lightning
theme: readthedocs
nav:
  - Start: index.md
  - From audit to adaptation:
      - data.md
      - audit.md
      - runs.md
      - check.md
      - adapt.md
  - Going further:
      - uncertainty.md
      - choosing.md
      - shortcuts.md
      - explain.md
      - groups.md
      - python.md
      - lightning.md
      - monitoring.md
      - scaling.md
  - How it works:
      - tcri.md
      - search.md
      - methods.md
      - learner.md
  - Evidence:
      - results.md
      - speed.md
      - datasets.md
  - Reference:
      - architecture.md
      - api.md
markdown_extensions:
  - fenced_code
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/layout]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
validation:
  anchors: warn
