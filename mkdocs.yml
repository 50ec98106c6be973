site_name: tg_epistemic
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
watch: [README.md, CHANGELOG.md, tg_epistemic]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: info
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - attr_list
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - graphs.md
  - The layer:
      - layer.md
      - training-scripts.md
      - equations.md
      - convs.md
      - adaptation.md
  - Images:
      - models.md
      - vision-language.md
  - Research:
      - benchmarks.md
      - taxonomy.md
      - data.md
  - Measurements:
      - results.md
      - limits.md
      - speed.md
      - differences.md
  - Reference:
      - api.md
      - commands.md
      - changelog.md
      - contributing.md
      - Licence: license.md
