"""Short names for kernels."""

from gpuprof_auto.outside.page.short_names import short_names

ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{}, std::array<char*, 2ul> >(int)"
)


def test_a_name_gets_only_what_tells_it_from_the_others():
    expected = {
        "void vllm::rms_norm_kernel<c10::Half>(c10::Half*, int)": "rms_norm_kernel",
        ELEMENTWISE.format("CUDAFunctor_add<float>"): "vectorized_elementwise_kernel (CUDAFunctor_add)",
        ELEMENTWISE.format("FillFunctor<long>"): "vectorized_elementwise_kernel (FillFunctor, long)",
        ELEMENTWISE.format("FillFunctor<bool>"): "vectorized_elementwise_kernel (FillFunctor, bool)",
        "void split<2, 4>(int)": "split (2)",
        "void split<4, 2>(int)": "split (4)",
        "void copy(int*)": "copy #1",
        "void copy(int&)": "copy #2",
    }
    assert short_names(expected) == expected


def test_long_names_that_differ_only_at_their_ends_stay_apart():
    first, second = short_names(f"triton_{'fused_' * 30}{end}" for end in ("add_0", "mul_1")).values()
    assert first.endswith("(add)") and second.endswith("(mul)") and len(first) < 60
