"""A small engine of another package's, with a limit on its running requests, and its probe table."""

ENGINE = """
    import os, sys, time

    class Engine:
        def __init__(self, limit):
            self.limit, self.waiting, self.running, self.api_key = limit, [], [], 987654321

        def add(self, name, prompt, output):
            self.waiting.append({"id": name, "prompt": prompt, "output": output, "done": 0})

        def schedule(self):
            room = self.limit - len(self.running)
            new, self.waiting = self.waiting[:room], self.waiting[room:]
            self.running += new
            return new

        def run(self, new):
            time.sleep(0.005)
            for request in new or self.running:
                request["done"] += 1
            ended = [request for request in self.running if request["done"] == request["output"]]
            self.running = [request for request in self.running if request not in ended]
            return ended

        def serve(self):
            while self.waiting or self.running:
                self.run(self.schedule())

    def settings(engine): return vars(engine)
    def queued(engine, name, tokens, _): return [{"id": name, "event": "queued", "prompt_tokens": tokens}]
    def scheduled(new, engine): return [{"id": request["id"], "event": "scheduled"} for request in new]

    def load(new, engine):
        running, waiting = len(engine.running), len(engine.waiting)
        counts = {"running": running, "waiting": waiting, "most_running": engine.limit}
        return counts | {"held_by": "limit" if waiting else None, "cache_use": running / 10}

    def describe(engine, new):
        size = len(new or engine.running)
        return {"stage": "prefill" if new else "decode", "batch_size": size, "tokens": size}

    def stepped(ended, engine, new):
        events = [{"id": request["id"], "event": "first_token"} for request in new]
        return events + [{"id": r["id"], "event": "finished", "output_tokens": r["done"]} for r in ended]
"""
PROBES = """
    version = 1
    probe = [
        { at = "tiny:Engine.serve", span = false, settings = "tiny:settings" },
        { at = "tiny:Engine.add", span = false, requests = "tiny:queued" },
        { at = "tiny:Engine.schedule", requests_after = "tiny:scheduled", load = "tiny:load" },
        { at = "tiny:Engine.run", describe = "tiny:describe", requests_after = "tiny:stepped" },
    ]
"""
OPTIONS = "--probes probes.toml"


def write_server(project, requests, limit=2, engine=ENGINE):
    """`requests` are an id, and the tokens of its prompt and its output. LIMIT overrides the limit."""
    project.write("tiny.py", engine)
    project.write("probes.toml", PROBES)
    project.write(
        "main.py",
        f"""
        import os, tiny
        engine = tiny.Engine(int(os.environ.get("LIMIT", {limit})))
        for request in {requests!a}:
            engine.add(*request)
        engine.serve()
        print("served")
        """,
    )
