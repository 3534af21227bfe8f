site_name: reidzoo
site_description: Re-identification with one model zoo, one trainer and one evaluator
use_directory_urls: false # so that the site also opens from a file system

theme:
  name: readthedocs
  highlightjs: false # it would load from a CDN; Pygments highlights at build time
  navigation_depth: 2
extra_css: [style.css]

nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Guides:
      - custom-data.md
      - training.md
      - custom-loop.md
      - callbacks.md
      - deploying.md
      - benchmarks.md
      - cluster.md
      - extending.md
      - paper.md
  - Tasks:
      - infrared.md
      - vehicles.md
      - text.md
  - Reference:
      - models.md
      - datasets.md
      - evaluation.md
      - settings.md
      - formats.md
      - glossary.md
      - troubleshooting.md
  - API reference:
      - api/index.md
      - api/models.md
      - api/data.md
      - api/losses.md
      - api/callbacks.md
      - api/evaluation.md
      - api/plugins.md
  - Measurements:
      - results.md
      - parity.md
      - performance.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
