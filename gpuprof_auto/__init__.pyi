from gpuprof_auto.inside.session import instrument as instrument
from gpuprof_auto.inside.session import uninstrument as uninstrument
from gpuprof_auto.inside.spans.helpers import forward_nvtx_range as forward_nvtx_range
from gpuprof_auto.inside.spans.helpers import operations_nvtx_range as operations_nvtx_range
from gpuprof_auto.inside.spans.helpers import profile_method as profile_method
from gpuprof_auto.inside.spans.helpers import profile_range as profile_range
from gpuprof_auto.inside.spans.helpers import scheduler_nvtx_method as scheduler_nvtx_method
