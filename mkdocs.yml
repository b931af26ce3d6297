site_name: iccl_jax
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_source: false, show_root_toc_entry: false, separate_signature: true, show_bases: false}
nav:
  - index.md
  - tutorial.md
  - build.md
  - Jobs:
      - report.md
      - theory.md
      - training.md
      - pretraining.md
      - sweeps.md
      - planning.md
      - tables.md
      - language_models.md
      - text_tasks.md
      - servers.md
      - remedies.md
      - predictors.md
  - Reference:
      - api.md
      - glossary.md
      - limits.md
      - benchmarks.md
      - architecture.md
      - related_work.md
