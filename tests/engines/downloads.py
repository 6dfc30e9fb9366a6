"""What the engine tests and benchmarks need from the network. Run it before entering loopback.sh."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

ENVIRONMENTS = Path(__file__).parents[2] / ".venvs"
SMOL_MODEL = ENVIRONMENTS / "models" / "SmolLM2-135M-Instruct"
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]
# The versions that the facts in the probe tables come from, and one from each layout in between.
SGLANG_VERSIONS = [
    "0.2.5",
    "0.2.7",
    "0.3.6",
    "0.4.6.post5",
    "0.5.4",
    "0.5.10",
    "0.5.12",
    "0.5.14",
    "0.5.23",
    "1.0.1",
]
VERSIONS = {
    "sglang": SGLANG_VERSIONS,
    "torch-memory-saver": ["0.0.6", "0.0.10"],
    "transformers": ["4.57.6", "5.0.0", "5.5.0", "5.27.1"],
    "vllm": ["0.10.2", "0.20.2", "0.35.0"],
}
WHEELS = [(name, version) for name, versions in VERSIONS.items() for version in versions]


def wheel(name, version):
    return next((ENVIRONMENTS / "wheels").glob(f"{name.replace('-', '_')}-{version}-*.whl"), None)


def main():
    for name, version in WHEELS:
        if not wheel(name, version):
            download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", ENVIRONMENTS / "wheels"]
            subprocess.run([sys.executable, "-m", "pip", *download, f"{name}=={version}"], check=True)
    for name in MODEL_FILES:
        if not (SMOL_MODEL / name).exists():
            hf_hub_download(f"HuggingFaceTB/{SMOL_MODEL.name}", name, local_dir=SMOL_MODEL)


if __name__ == "__main__":
    main()
