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
  - Learn:
      - The theorist: theorist.md
      - The experimenter: experimenter.md
      - The prompt engineer: prompt_engineer.md
      - Your own experiment: own_experiment.md
  - Do a job:
      - report.md
      - training.md
      - evaluating.md
      - sweeps.md
      - planning.md
      - language_models.md
      - prompt_search.md
      - files.md
  - Understand:
      - findings.md
      - theory.md
  - Look up:
      - api.md
      - models.md
      - limits.md
      - benchmarks.md
      - architecture.md
