import json
import subprocess
import time
import urllib.request

import pytest

from tests.engines.sglang import free_port
from tests.support import transformers_programs as programs
from tests.support.answers import requests_of
from tests.support.programs import RunFolder, clean_environment

pytestmark = pytest.mark.slow


def test_generate(project, tiny_llama):
    programs.check_generate(project, tiny_llama)


def test_continuous_batching(project, tiny_llama):
    programs.check_continuous_batching(project, tiny_llama)


def stages(run):
    return "".join(step["stage"][0] for step in run.manifest["captures"][0]["steps"])


def test_beams_chunks_drafts_and_a_hand_written_loop(project, tiny_llama):
    project.write(
        "main.py",
        programs.LOAD,
        """
        import copy
        generate(4, num_beams=2)
        generate(6, prefill_chunk_size=2)
        model(input_ids=torch.ones(1, 3, dtype=torch.long))
        generate(4, batch=1, assistant_model=copy.deepcopy(model))
        """,
    )
    command = ("python", "main.py", tiny_llama)
    run = project.profile("--capture any:99", *command)
    assert run.stdout == project.run(*command).stdout
    beams, chunks, by_hand = "pddd", "pppddd", "p"
    assert stages(run).startswith(beams + chunks + by_hand)
    assisted = stages(run).removeprefix(beams + chunks + by_hand)
    assert assisted.count("p") == 1 and assisted.count("d") >= 2


def test_compiled_decoding_is_stepped_without_a_new_graph(project, tiny_llama):
    project.write(
        "main.py",
        programs.LOAD,
        """
        config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
        config._compile_all_devices = True
        for _ in range(2):
            generate(4, cache_implementation="static", compile_config=config)
        print(dict(torch._dynamo.utils.counters["stats"]))
        """,
    )
    command = ("python", "main.py", tiny_llama)
    run = project.profile("--capture any:6:start_step=3", *command)
    assert run.stdout == project.run(*command).stdout and "'unique_graphs': 1" in run.stdout
    assert stages(run) == "ddpddd"


def test_a_root_module_that_only_wraps_generate_is_not_the_step(project, tiny_llama):
    project.write(
        "main.py",
        programs.LOAD,
        """
        class Pipeline(torch.nn.Module):
            def forward(self):
                generate(4)
        Pipeline()(), Pipeline()()
        """,
    )
    run = project.profile("--capture any:8", "python", "main.py", tiny_llama)
    assert stages(run) == "pdddpddd" and len(run.trace().steps) == 8


@pytest.mark.parametrize("flags", ["", "--continuous-batching --cb-num-blocks 64 --cb-max-batch-tokens 128"])
def test_transformers_serve(tiny_llama, tmp_path, flags):
    port, run = free_port(), RunFolder(tmp_path / "run")
    command = (
        f"transformers serve {tiny_llama} --host 127.0.0.1 --port {port} --device cpu --dtype float32 {flags}"
    )
    launcher = ["gpuprof-run", "-o", run.directory, "--capture", "prefill:2,decode:5"]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def chat(prompt):
        body = {"model": str(tiny_llama), "messages": [{"role": "user", "content": prompt}], "max_tokens": 4}
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        with client.open(
            urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=120
        ) as reply:
            return json.load(reply)["usage"]["completion_tokens"]

    environment = clean_environment(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_UPDATE_CHECK="1")
    with subprocess.Popen([*launcher, *command.split()], env=environment) as server:
        try:
            deadline = time.monotonic() + 180
            while True:
                try:
                    client.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    assert server.poll() is None and time.monotonic() < deadline
                    time.sleep(0.2)
            assert [chat(prompt) for prompt in ("w5 w6 w7", "w8 w9")] == [4, 4]
        finally:
            server.terminate()
    assert run.trace("*-EXTEND").steps == ["step[EXTEND bs=1 toks=3]", "step[EXTEND bs=1 toks=2]"]
    assert run.trace("*-DECODE").steps == ["step[DECODE bs=1]"] * 5


CROWDED = """
    import json, time
    config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=3, max_batch_tokens=600,
                                                  max_requests_per_batch=2)
    manager = model.init_continuous_batching(config, continuous_batching_config=sizes)
    for name, first in (("a", 10), ("b", 20), ("c", 30), ("cancelled", 40)):
        manager.add_request(list(range(first, first + 240)), name, max_new_tokens=40, record_timestamps=True)
    manager.start()
    results = [manager.get_result(timeout=60)]
    manager.cancel_request("cancelled")
    results += [manager.get_result(timeout=60) for _ in range(2)]
    manager.stop(block=True)
    print(json.dumps({result.request_id: len(result.generated_tokens) for result in results}))
"""


def test_requests_that_queue_are_preempted_and_are_cancelled(project, tiny_llama):
    project.write("main.py", programs.LOAD, CROWDED)
    run = project.profile("", "python", "main.py", tiny_llama)
    found = {one.id: one for one in requests_of(run.directory).requests}
    ended = {name: one.output_tokens for name, one in found.items() if one.finish == "finished"}
    assert (
        ended == json.loads(run.stdout) == dict.fromkeys("abc", 40) and found["cancelled"].finish == "aborted"
    )
    assert {one.prompt_tokens for one in found.values()} == {240} and run.warnings == []
    assert (found["c"].cause, found["c"].reason) in (("queued", "limit"), ("queued", "cache"))
    assert found["a"].preemptions + found["b"].preemptions == 1
    assert run.manifest["engine_settings"]["max_requests_per_batch"] == "2"


def test_a_model_whose_generate_raised_can_be_freed(project, tiny_llama):
    project.write(
        "main.py",
        f"""
        import gc, weakref, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tiny_llama)!r})
        try:
            model.generate(torch.ones(1, 3, dtype=torch.long), no_such_option=1)
        except ValueError:
            model = weakref.ref(model)
        gc.collect()
        print(model() is None)
        """,
    )
    assert project.profile().stdout == "True\n"


def test_a_generate_that_raises_is_aborted_and_one_in_an_except_block_is_not(project, tiny_llama):
    project.write(
        "main.py",
        programs.LOAD,
        """
        try:
            generate(3, no_such_option=1)
        except ValueError:
            generate(4)
        generate(5)
        """,
    )
    run = project.profile("", "python", "main.py", tiny_llama)
    finishes = {request.id: request.finish for request in requests_of(run.directory).requests}
    assert finishes == {"generate-1": "aborted", "generate-2": "finished", "generate-3": "finished"}
