site_name: torch-spahm
theme: readthedocs

nav:
  - Getting started: index.md
  - How to:
      - tables.md
      - matching.md
      - families.md
      - gaussian-processes.md
      - fine-layer.md
      - gp-refinement.md
      - networks.md
      - mixtures.md
      - topics.md
      - hidden-markov-models.md
  - Federating:
      - flower.md
      - deployment.md
      - new-kind.md
      - privacy.md
  - Commands:
      - cli.md
      - fusing-files.md
      - noaa-data.md
  - Results:
      - noaa-results.md
      - network-results.md
      - simulation.md
      - benchmarks.md
  - Reference:
      - method.md
      - api.md
      - architecture.md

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
