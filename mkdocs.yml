site_name: iccl_jax
strict: true
use_directory_urls: false
exclude_docs: tools/
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.snippets: {check_paths: true}
nav:
  - Start: index.md
  - build.md
  - Tutorials:
      - The theorist: theorist.md
      - The experimenter: experimenter.md
      - The prompt engineer: prompt_engineer.md
  - Theory:
      - theory.md
      - pretraining.md
      - predictors.md
      - sweeps.md
      - planning.md
  - Experiments:
      - report.md
      - tasks.md
      - training.md
      - networks.md
      - evaluating.md
      - tables.md
  - Language models:
      - language_models.md
      - prompt_search.md
      - text_tasks.md
      - servers.md
  - Results:
      - findings.md
      - remedies.md
  - Reference:
      - api.md
      - models.md
      - glossary.md
      - limits.md
      - benchmarks.md
      - architecture.md
      - related_work.md
