"""Programs that run on every supported version of Transformers."""

from tests.support.answers import requests_of

LOAD = """
    import sys, torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)

    def generate(length, batch=2, **options):
        ids = torch.arange(10, 10 + batch * length).view(batch, length)
        options = dict(max_new_tokens=4, min_new_tokens=4, do_sample=False, pad_token_id=0) | options
        print(model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist())
"""

GENERATE = "generate(4); generate(1); generate(5)"

BATCHING = """
    config = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=2, pad_token_id=0)
    sizes = dict(num_blocks=32, block_size=32, max_batch_tokens=16)
    if hasattr(transformers, "ContinuousBatchingConfig"):
        sizes.pop("block_size")
        options = dict(continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes))
    else:
        vars(config).update(sizes)
        model.set_attn_implementation("sdpa_paged")
        options = {}
        from transformers.generation.continuous_batching.cache import PagedAttentionMemoryHandler as Memory
        Memory.get_available_memory = staticmethod(lambda *_: 1 << 30)  # it can only ask a GPU
    manager = model.init_continuous_batching(config, **options)
    requests = [manager.add_request(list(range(10, 10 + n)), max_new_tokens=8) for n in (5, 30)]
    manager.start()
    results = [manager.get_result(timeout=60) for _ in requests]
    manager.stop(block=True)
    print(sorted(result.generated_tokens for result in results))
"""


def lengths_of_requests(run):
    requests = requests_of(run.directory).requests
    assert all(one.finish == "finished" and 0 < one.ttft_ms < one.total_ms for one in requests)
    return sorted((one.prompt_tokens, one.output_tokens) for one in requests)


def check_generate(project, model, **variables):
    project.write("main.py", LOAD, GENERATE)
    command = ("python", "main.py", model)
    run = project.profile("--capture prefill:2,decode:5", *command, **variables)
    assert run.stdout == project.run(*command, **variables).stdout
    assert run.trace("*-EXTEND").steps == ["step[EXTEND bs=2 toks=8]", "step[EXTEND bs=2 toks=2]"]
    decode = run.trace("*-DECODE")
    assert decode.steps == ["step[DECODE bs=2]"] * 5
    assert decode.names("cpu_op").count("aten::embedding") == 5
    (worker,) = run.manifest["ranks"]
    assert (worker["steps"], worker["step_source"]) == ({"prefill": 3, "decode": 9}, "transformers")
    assert lengths_of_requests(run) == [(1, 4), (4, 4), (5, 4)]
    assert (run.manifest["probes"]["missing"], run.warnings) == ([], [])


def check_continuous_batching(project, model, **variables):
    project.write("main.py", LOAD, BATCHING)
    command = ("python", "main.py", model)
    run = project.profile("--capture prefill:1,mixed:2,decode:3", *command, **variables)
    assert run.stdout == project.run(*command, **variables).stdout
    # 5 + 11 prompt tokens, then 15 and 4 more beside the first request's decoding.
    assert run.trace("*-EXTEND").steps == ["step[EXTEND bs=2 toks=16]"]
    assert run.trace("*-MIXED").steps == ["step[MIXED bs=2]"] * 2
    one_step = ["scheduler.run_batch", "step[DECODE bs=2]", "scheduler.process_batch_result"]
    assert run.trace("*-DECODE").spans == [*one_step, "scheduler.get_next_batch_to_run"] * 3
    assert lengths_of_requests(run) == [(5, 8), (30, 8)]
    assert (run.manifest["probes"]["missing"], run.warnings) == ([], [])
