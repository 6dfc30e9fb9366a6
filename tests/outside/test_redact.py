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
        ("serve --enable-p2p-check --moe-a2a-backend deepep --top-k 5 -tp 2 --context-length 64", None),
        (
            "python -s /usr -P -m serve --max-total-tokens 9 --tokenizer-path org/name --pin-memory --tp 2",
            None,
        ),
        ("serve --api-key --abc --tp-size 2 --unknown", "serve --api-key *** --tp-size 2 --unknown"),
        ("serve --no-auth --port 80 --model --Zq7", "serve --no-auth --port 80 --model ***"),
        ("vllm serve org/monkey-7b --tp 2 -k 1234 -k --hunter", "vllm serve *** --tp 2 -k *** -k ***"),
        ("serve --api 1234 --apiKey 1234 --port 80", "serve --api *** *** *** --port 80"),
    ],
)
def test_only_harmless_arguments_are_recorded(command, recorded):
    assert " ".join(redact_command(command.split())) == (recorded or command)


FLAGS = "--api-key --api_key --apikey --apiKey --API-KEY -api-key --api-ke --api-k --api- --api --ap --a"
FLAGS += " --admin-api-key --admin --hf-token --hf-tok --hf --hf-tokens --tok --db.password --db-pas --pw"
FLAGS += " --wandb-ke --auth-mode --header --pin --license"
SECRETS = [
    "4711",
    "Zq7xK_9",
    "--Zq7xK_9",
    "--hunter",
    "--sk-live-abc",
    "--5f3a9c0b",
    "-Zq",
    "--Zq=7x",
    "/usr",
    "run",
]


@pytest.mark.parametrize("flag", FLAGS.split())
def test_no_spelling_of_a_flag_lets_its_value_through(flag):
    for secret in SECRETS:
        for given in ([flag, secret], [f"{flag}={secret}"], [flag, "first", secret], [flag, "--", secret]):
            recorded = redact_command(["server", *given, "--port", "80"])
            assert secret.partition("=")[0] not in " ".join(recorded[1:]).replace(flag, ""), given
            assert recorded[-2:] == ["--port", "80"], given
