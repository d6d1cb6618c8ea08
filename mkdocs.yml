site_name: purejaxppo
strict: true
use_directory_urls: false
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Start: [index.md, tutorial.md, purejaxrl.md, architecture.md]
  - How-to:
      - runs.md
      - papers.md
      - own-environment.md
      - networks.md
      - extensions.md
      - sweeps.md
      - rewards.md
      - export.md
      - robots.md
      - opponents.md
      - language.md
      - gpu.md
      - devices.md
  - Reference:
      - api.md
      - config.md
      - environments.md
      - gymnasium.md
      - algorithms.md
      - metrics.md
      - presets.md
      - formats.md
      - kernel.md
      - benchmarks.md
      - comparisons.md

plugins:
  - search

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }

extra_javascript: [https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js]
