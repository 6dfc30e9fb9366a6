"""What must never reach the run directory."""

import gzip

from tests.support.snippets import TOKEN_LOOP

PROMPT, KEY, TOKEN = "my landlord's private address", "sk-live-5ecre7", "hf_t0ken0fTheUser"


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
    for file in (path for path in run.directory.rglob("*") if path.is_file()):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert not [secret for secret in ("landlord", KEY, TOKEN) if secret.encode() in content], file
