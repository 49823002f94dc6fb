name: splitlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  # PoCL is the built-in CPU device; ocl-icd-system adds the machine's own GPU drivers.
  - pyopencl
  - pocl-cpu
  - ocl-icd-system
  - numpy
  - pandas
  - matplotlib-base
  - rich
  - typer
  - jupyterlab
  - anywidget
  - ipywidgets
  - papermill
  - cloudpickle
  - tqdm
  - pip
