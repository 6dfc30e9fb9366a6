import pytest

from gpuprof_auto.outside.launch.redact import redact_command


@pytest.mark.parametrize(
    ("command", "recorded"),
    [
        ("python -m sglang.launch_server --model-path org/model --tp 2 --mem-fraction-static=0.8", None),
        ("vllm serve /usr --max-num-batched-tokens 64 --enforce-eager", None),
        ("serve --api-key 1234 5678 --port 80", "serve --api-key *** *** --port 80"),
        ("serve --admin-api-key=abc --hf_token abc", "serve --admin-api-key=*** --hf_token ***"),
        ("python -c print(1) hello -psecret", "python -c *** *** ***"),
        ("env HF_TOKEN=abc serve --prompt run --unknown word", "env *** serve --prompt *** --unknown ***"),
        ("serve --model https://user:word@host/m", "serve --model ***"),
    ],
)
def test_only_harmless_arguments_are_recorded(command, recorded):
    assert " ".join(redact_command(command.split())) == (recorded or command)
