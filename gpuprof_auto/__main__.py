"""python -m gpuprof_auto, which is the gpuprof command in the form that torchrun takes."""

from gpuprof_auto.outside.cli.main import gpuprof

gpuprof(prog_name="gpuprof")
