"""Writes the rig's model to a folder, with four spare tokens renamed to Qwen3's markers.

vLLM's `qwen3` and `hermes` parsers look for these tokens. docs/load-testing.md shows the use.

    python thinking_model.py FOLDER
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}


def write_model(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        text = Path(hf_hub_download(MODEL, name)).read_text(encoding="utf-8")
        for spare, marker in MARKERS.items():
            text = text.replace(spare, marker)
        data = json.loads(text)
        # vLLM drops special tokens from an answer before its parsers see the text.
        for token in *data.get("added_tokens", []), *data.get("added_tokens_decoder", {}).values():
            token["special"] &= token["content"] not in MARKERS.values()
        (folder / name).write_text(json.dumps(data), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_model(Path(sys.argv[1]))
