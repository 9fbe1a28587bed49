"""Makes a page that ranks sentences by their meaning, with MiniLM compiled to WebAssembly:

    python examples/web/build.py site && python -m http.server --directory site

The model, of 23 MB, comes from the Hugging Face hub, which needs `pip install huggingface_hub`.
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import ircomp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

site = Path(sys.argv[1] if len(sys.argv) > 1 else "site")
site.mkdir(exist_ok=True)
ircomp.build(hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx"), site / "minilm.wasm")
shutil.copyfile(hf_hub_download(REPOSITORY, "vocab.txt"), site / "vocab.txt")
shutil.copyfile(Path(__file__).with_name("index.html"), site / "index.html")
