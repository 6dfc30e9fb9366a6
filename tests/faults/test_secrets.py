"""What must never reach the run directory."""

import gzip

from tests.support.snippets import TOKEN_LOOP

PROMPT, KEY, TOKEN = "my landlord's private address", "sk-live-5ecre7", "hf_t0ken0fTheUser"


def holders(run, *secrets):
    files = [path for path in run.directory.rglob("*") if path.is_file()]
    contents = (gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files)
    return [
        (file.name, secret)
        for file, content in zip(files, contents, strict=True)
        for secret in secrets
        if secret.encode() in content
    ]


def test_no_prompt_key_or_token_is_in_any_file(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import os, sys, time

        def label(prompt, key, token):
            return {}[prompt, key, token]

        def answer(prompt, key, token):
            generate(12)
            time.sleep(0.3)  # long enough for a sample of the stack

        for _ in range(2):
            answer(sys.argv[1], sys.argv[3], os.environ["HF_TOKEN"])
        """,
    )
    project.write("p.toml", 'version = 1\n[[probe]]\nat = "__main__:answer"\nbefore = "__main__:label"')
    options = "--capture prefill:2,decode:3 --with-stack --record-shapes --layers 2 --probes p.toml"
    run = project.profile(
        options, "python", "main.py", PROMPT, "--api-key", KEY, f"--key={KEY}", HF_TOKEN=TOKEN
    )
    assert run.warnings == ["probe-failed"] and KEY in run.stderr
    assert len(run.trace_names) == 2 and len(run.step_logs[0].stacks)
    assert holders(run, "landlord", KEY, TOKEN) == []


SPELLINGS = [
    ["--api-key", "--Zq7xK1"],
    ["--api_key=Zq7xK2", "Zq7xK3", "--port", "80"],
    ["--api", "9081726", "--port", "80"],
    ["-k", "9081726", "-kZq7xK4", "--unheard-of", "--Zq7xK5"],
    ["--extra", '{"api_key": "Zq7xK6"}', '--overrides={"token":"Zq7xK7"}', "--port", "80"],
    ["--model", "https://ada:Zq7xK8@localhost/m", "--model-path=s3://bucket/m?token=Zq7xK9", "--port", "80"],
    ["-H", "Authorization: Bearer Zq7xK10", "Authorization:", "Bearer", "9081726"],
]


def test_no_spelling_of_a_secret_is_in_any_file(project):
    project.write("main.py", TOKEN_LOOP, "generate()")
    script = 'KEY=Zq7xK11 python main.py --api-key Zq7xK12 "$@"'
    arguments = [argument for spelling in SPELLINGS for argument in spelling]
    run = project.profile(
        "--capture decode:2 --with-stack", "env", "A=Zq7xK13", "sh", "-c", script, "sh", *arguments
    )
    assert run.trace_names and (run.directory / "report.html").exists()
    assert run.manifest["command"].count("80") == 4
    assert holders(run, "Zq7xK", '"9081726"', " 9081726 ") == []
