"""A small chat server with a few clients of its own. It knows nothing of gpuprof."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name three primary colours.", "What does a profiler do?"]

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)


def answer(question: str) -> str:
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs.to(device), max_new_tokens=24, do_sample=False)
    return str(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["question"]
        body = json.dumps({"answer": answer(question)}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def ask_all(server: HTTPServer) -> None:
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for question in QUESTIONS:
            body = json.dumps({"question": question}).encode()
            with client.open(f"http://127.0.0.1:{server.server_port}", body) as response:
                print(f"{question}\n  {json.load(response)['answer']!r}", flush=True)
    finally:
        server.shutdown()


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=ask_all, args=(server,)).start()
        server.serve_forever()
