site_name: ragbag
use_directory_urls: false  # so that the pages also open from disk
strict: true
hooks: [docs/site_pages.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: repository/

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - reading.md
      - finding-files.md
      - preparing.md
      - writing.md
      - folders.md
      - loading.md
      - training.md
      - transformers.md
      - images.md
      - audio.md
      - scale.md
      - command-line.md
  - Formats:
      - parquet.md
      - text.md
      - media-folders.md
      - webdataset.md
      - tfrecord.md
      - tfds.md
      - arrays.md
      - your-own-format.md
  - Genomics:
      - genomics.md
      - genomics-targets.md
      - genomics-cohorts.md
      - genomics-store.md
  - Coming from:
      - Hugging Face datasets: from-hugging-face.md
      - tf.data: from-tf-data.md
      - The tfrecord package: from-tfrecord.md
      - FFCV: from-ffcv.md
  - Reference:
      - API at a glance: api.md
      - reference.md
      - reference-genomics.md
      - reference-ray.md
      - reference-transformers.md
      - limits.md
      - formats.md
      - performance.md
      - repository/CHANGELOG.md
  - Development:
      - repository/CONTRIBUTING.md
      - architecture.md
      - kernels.md

validation:
  omitted_files: warn
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the theme would fetch its fonts from Google
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      # The same anchors as on GitHub, where the pages are read too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}  # tests/test_help.py checks the arguments
            docstring_section_style: list
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
