import json


def checks(project, *options, expect, **variables):
    report = json.loads(
        project.run("gpuprof", "doctor", "--json", *options, expect=expect, **variables).stdout
    )
    assert (report["schema"], report["ok"]) == (1, not expect)
    return {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}


def test_a_sound_set_up_passes_and_leaves_nothing(project):
    stdout = project.run("gpuprof", "doctor", "--capture", "decode:5").stdout
    for line in (
        "ok      transformers: 5.27.1; 13 of 13 probes",
        "absent  vllm: not installed",
        "ok      CPU: torch 2.",
    ):
        assert line in stdout
    assert list(project.path.iterdir()) == []


def test_what_was_asked_for_and_cannot_work_fails(project):
    project.write("app.py", "raise SystemExit('imported')\nclass Model:\n    def forward(self): pass")
    spans = "--span=app:Model.forward,app:Model.froward,__main__:step"
    found = checks(project, "--activities=rpd,mem", "-o", "/proc/run", spans, expect=1)
    failed = {name for name, (status, _) in found.items() if status == "failed"}
    assert failed >= {"RPD", "/proc/run"} and "--nsys" not in failed
    unseen = "not seen, so checked only in the run: Model.froward, step"
    assert found["your code"] == ("unsure", f"1 of 3 probes found in the source; {unseen}")


def test_an_engine_whose_methods_have_moved_is_found_without_importing_it(project):
    project.write("site/vllm/__init__.py", "raise SystemExit('imported')")
    project.write("site/vllm/v1/utils.py", "def shutdown(): pass")
    project.write("site/vllm-9.0.dist-info/METADATA", "Name: vllm\nVersion: 9.0")
    status, detail = checks(project, expect=1, PYTHONPATH="site")["vllm"]
    assert status == "failed" and detail.startswith("9.0; 1 of ") and "missing engine.step, " in detail
