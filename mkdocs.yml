site_name: torch-spahm
theme: readthedocs

nav:
  - Getting started: index.md
  - How to:
      - tables.md
      - matching.md
      - families.md
      - fusing-files.md
      - gaussian-processes.md
      - bayesian-optimisation.md
      - fine-layer.md
      - gp-refinement.md
      - networks.md
      - mixtures.md
      - topics.md
      - hidden-markov-models.md
      - segments.md
  - Federating:
      - flower.md
      - deployment.md
      - privacy.md
  - Extending:
      - new-family.md
      - new-kind.md
      - architecture.md
  - Studies:
      - results.md
      - benchmarks.md
      - simulation.md
      - noaa-results.md
      - table-results.md
      - network-results.md
      - mixture-results.md
      - topic-results.md
      - hmm-results.md
      - segment-results.md
  - Reference:
      - method.md
      - cli.md
      - noaa-study.md
      - noaa-data.md
      - text-files.md
      - flower-messages.md
      - api.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            docstring_section_style: list
